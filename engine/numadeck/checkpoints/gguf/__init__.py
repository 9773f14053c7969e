"""GGUF files: their headers, tensors and vocabularies."""
