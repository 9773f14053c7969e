"""The full-screen demo: a stage and its scenes."""
