"""The way to the engine: the session, its requests and the worker thread."""
