"""Tokenizers, chat templates and the text of a reply."""
