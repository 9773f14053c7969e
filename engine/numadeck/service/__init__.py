"""The engine process, which answers the commands of `protocol`."""
