"""Tokenizers, chat formats and the options that a model gives for generating."""
