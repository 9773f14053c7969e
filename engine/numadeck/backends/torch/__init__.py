"""The executor for any torch device."""
