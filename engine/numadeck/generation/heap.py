"""Gives freed memory back to the system."""

import ctypes
import gc


def release_free_memory() -> None:
    """glibc keeps freed pages for reuse, so an unloaded model would still count as resident."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
