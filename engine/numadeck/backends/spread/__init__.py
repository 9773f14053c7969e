"""Runs a model over several machines."""
