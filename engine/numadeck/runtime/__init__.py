"""A loaded model: sampling, streaming, drafting and task heads."""
