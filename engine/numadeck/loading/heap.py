"""Gives freed memory back to the system."""

import ctypes
import gc

_M_ARENA_MAX = -8


def release_free_memory() -> None:
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """glibc keeps freed pages for reuse, and they still count as resident."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def use_one_heap() -> None:
    """Call before starting threads: `trim_heap` cannot shrink their own heaps."""
    if configure := getattr(ctypes.CDLL(None), "mallopt", None):
        configure(_M_ARENA_MAX, 1)
