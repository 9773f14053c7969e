"""Commands, events and reports: what the window and the engine say to each other."""
