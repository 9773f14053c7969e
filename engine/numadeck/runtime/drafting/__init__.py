"""Cheap guesses at the next tokens, for the target model to verify in one step."""
