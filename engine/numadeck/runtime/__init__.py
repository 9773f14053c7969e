"""Loaded models at work: the scheduler, requests, pages, sampling and drafting."""
