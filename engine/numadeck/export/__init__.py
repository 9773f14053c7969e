"""Writes a loaded model as GGUF."""
