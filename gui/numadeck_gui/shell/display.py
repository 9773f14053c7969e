"""Finds out beforehand whether Qt can open a window, because Qt aborts when it cannot."""

import ctypes
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from numadeck.errors import DeviceError

# Libraries that Qt's wheels do not bring, and their Debian packages.
_QT_LIBRARIES = {
    "libEGL.so.1": "libegl1",
    "libGL.so.1": "libgl1",
    "libdbus-1.so.3": "libdbus-1-3",
    "libfontconfig.so.1": "libfontconfig1",
    "libxkbcommon.so.0": "libxkbcommon0",
}
_X11_LIBRARIES = {
    "libxcb-cursor.so.0": "libxcb-cursor0",
    "libxcb-icccm.so.4": "libxcb-icccm4",
    "libxcb-image.so.0": "libxcb-image0",
    "libxcb-keysyms.so.1": "libxcb-keysyms1",
    "libxcb-render-util.so.0": "libxcb-render-util0",
    "libxcb-shape.so.0": "libxcb-shape0",
    "libxcb-xkb.so.1": "libxcb-xkb1",
    "libxkbcommon-x11.so.0": "libxkbcommon-x11-0",
}
_WITHOUT_WINDOW = "Without a window, `numadeck run`, `plan` and `bench` do the same work."


def check_display() -> None:
    if sys.platform != "linux":
        return
    platform = os.environ.get("QT_QPA_PLATFORM", "")
    wayland = Path(os.environ.get("XDG_RUNTIME_DIR", ""), os.environ.get("WAYLAND_DISPLAY", ""))
    uses_x11 = platform == "xcb" or (not platform and not wayland.is_socket())
    if uses_x11 and not os.environ.get("DISPLAY"):
        raise DeviceError("There is no display to open the window on.", _WITHOUT_WINDOW)
    _check_libraries(_QT_LIBRARIES | (_X11_LIBRARIES if uses_x11 else {}))
    if uses_x11 and not _x11_answers():
        raise DeviceError(f"The display {os.environ['DISPLAY']} does not answer.", _WITHOUT_WINDOW)


def _check_libraries(libraries: Mapping[str, str]) -> None:
    missing = {}
    for library, package in libraries.items():
        try:
            ctypes.CDLL(library)
        except OSError:
            missing[library] = package
    if missing:
        raise DeviceError(
            f"The window needs {', '.join(missing)}.",
            f"On Debian or Ubuntu run `sudo apt-get install {' '.join(missing.values())}`. "
            + _WITHOUT_WINDOW,
        )


def _x11_answers() -> bool:
    xcb = ctypes.CDLL("libxcb.so.1")
    xcb.xcb_connect.restype = ctypes.c_void_p
    connection = ctypes.c_void_p(xcb.xcb_connect(None, ctypes.byref(ctypes.c_int())))
    # A good connection stays open: a bare X server resets when its last client leaves.
    return not xcb.xcb_connection_has_error(connection)
