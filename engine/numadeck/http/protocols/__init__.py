"""Each protocol, as a translation to and from the engine's own requests."""
