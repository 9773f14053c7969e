"""`numadeck clear-compile-cache` and `numadeck engine`."""


def clear_compile_cache() -> None:
    """Delete what torch.compile has cached for numadeck."""
    from numadeck.hardware import compiling
    from numadeck.planning.fit import format_bytes

    print(f"Freed {format_bytes(compiling.clear_compile_cache())}.")


def engine() -> None:
    """Serve the window over standard input and output. The window starts this itself."""
    from numadeck.service.process import serve

    serve()
