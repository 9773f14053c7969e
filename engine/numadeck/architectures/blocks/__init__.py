"""Each kind of branch in a layer, lowered to operations."""
