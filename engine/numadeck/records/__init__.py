"""What users keep: the history and profiles."""
