"""Checkpoints as transformers stores them: a config beside safetensors or torch files."""
