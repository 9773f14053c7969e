"""The engine process, its messages and its clients."""
