"""Models on the hub and in its cache."""
