"""What is kept on disk: the history, profiles, conversations, reports and the machine's speeds."""
