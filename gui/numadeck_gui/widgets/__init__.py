"""Small themed controls that know nothing of the session."""
