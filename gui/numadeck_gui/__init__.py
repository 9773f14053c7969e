"""The numadeck window."""
