"""GGUF files, presented as the transformers checkpoints that they were made from."""
