"""Measuring speed and quality, and keeping the results."""
