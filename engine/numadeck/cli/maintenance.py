"""`numadeck clear-compile-cache`, `numadeck install-launcher` and `numadeck engine`."""

import re
import sys

from numadeck.storage import write_atomically
from numadeck.units import format_bytes


def clear_compile_cache() -> None:
    """Delete what torch.compile has cached for numadeck."""
    from numadeck.hardware import compiling

    print(f"Freed {format_bytes(compiling.clear_compile_cache())}.")


def install_launcher() -> None:
    """Add numadeck, with its icon, to this user's application menu on a Linux desktop."""
    import platformdirs

    from numadeck.bundled import resource

    # The menu does not know this environment's PATH. Exec is unescaped twice, and expands "%".
    python = re.sub(r'["`$\\]', r"\\\g<0>", sys.executable).replace("\\", "\\\\")
    command = f'Exec="{python.replace("%", "%%")}" -m numadeck'
    entry = resource("numadeck.desktop").read_text().replace("Exec=numadeck", command)
    icon = resource("icons", "numadeck.svg").read_text()
    for name, text in (
        ("icons/hicolor/scalable/apps/numadeck.svg", icon),
        ("applications/numadeck.desktop", entry),
    ):
        path = platformdirs.user_data_path() / name
        write_atomically(path, text.encode())
        print(f"Wrote {path}")


def engine() -> None:
    """Serve the window over standard input and output. The window starts this itself."""
    from numadeck.service.process import serve

    serve()
