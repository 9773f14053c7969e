"""PEFT's LoRA adapters, merged into a checkpoint as it is read."""
