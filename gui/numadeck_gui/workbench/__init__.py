"""Tune, Quality, History, Bench, profiles and the demo."""
