"""Memoisation that `NUMADECK_CACHE=0` switches off."""

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def caching_enabled() -> bool:
    return os.environ.get("NUMADECK_CACHE", "").strip().lower() not in {"0", "off", "false", "no"}


def memoized(function: Callable[P, R]) -> Callable[P, R]:
    """Remember results by their (hashable) arguments, unless caching is off at the call."""
    results: dict[object, R] = {}

    @functools.wraps(function)
    def lookup(*args: P.args, **kwargs: P.kwargs) -> R:
        if not caching_enabled():
            return function(*args, **kwargs)
        key = args, tuple(kwargs.items())
        if key not in results:
            results[key] = function(*args, **kwargs)
        return results[key]

    return lookup
