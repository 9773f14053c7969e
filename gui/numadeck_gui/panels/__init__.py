"""The side panels, which together spell one `Settings`, and their dialogs."""
