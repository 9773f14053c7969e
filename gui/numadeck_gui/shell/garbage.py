"""Keeps Python's cycle collector on the window's thread."""

import gc
from functools import cache

from pyqtgraph.util.garbage_collector import GarbageCollector


@cache
def collect_only_on_this_thread() -> GarbageCollector:
    """Otherwise any thread that allocates may destroy Qt objects, which can crash or deadlock."""
    gc.freeze()  # The modules stay, and would only make each full collection pause longer.
    return GarbageCollector()
