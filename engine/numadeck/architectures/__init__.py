"""Model families, and their lowering to one list of operations."""
