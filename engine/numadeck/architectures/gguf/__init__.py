"""What a GGUF file's keys and tensor names mean. Each family adds its own."""
