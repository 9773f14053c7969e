"""Ollama's models: a GGUF file, and a manifest of what Ollama adds to it."""
