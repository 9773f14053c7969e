"""Measuring speed and quality, and searching for the best settings."""
