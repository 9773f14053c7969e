"""Rounds weights to suit the inputs that a sample text gives them."""
