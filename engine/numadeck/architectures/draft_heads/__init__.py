"""Small networks that guess further tokens from a decoder's final hidden state."""
