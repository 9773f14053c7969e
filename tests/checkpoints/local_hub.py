"""A stand-in for the hub on loopback, which can stall, drop or corrupt an answer."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40


class LocalHub(ThreadingHTTPServer):
    """Serves each folder `root/OWNER/NAME` as a repository."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sent = []  # (file, start, stop)
        self.cut_after = None  # Bytes of an answer, after which it is dropped or stalls.
        self.stall = False
        self.corrupt = False
        self.honour_ranges = True
        self.stalled = threading.Event()
        self.released = threading.Event()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


def _describe(path, folder):
    data = path.read_bytes()
    entry = {
        "type": "file",
        "path": path.relative_to(folder).as_posix(),
        "size": len(data),
        "oid": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest(),
    }
    if path.suffix != ".json":
        digest = hashlib.sha256(data).hexdigest()
        entry["lfs"] = {"size": len(data), "oid": digest, "pointerSize": 130}
    return entry


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        parts = self.path.partition("?")[0].split("/")[1:]
        if parts[0] == "api":
            self._list(self.server.root.joinpath(*parts[2:4]))
        elif parts[0] == "cdn":
            self._send(self.server.root.joinpath(*parts[1:3], *parts[5:]))
        elif parts[1] == "gated":
            self._start(403, 0, {"X-Error-Code": "GatedRepo"})
        else:
            self._start(302, 0, {"Location": f"/cdn{self.path}"})

    def _start(self, status, length, headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _list(self, folder):
        if not folder.is_dir():
            self._start(401, 0, {})
            return
        files = [_describe(path, folder) for path in folder.rglob("*") if path.is_file()]
        body = json.dumps(
            files if "/tree/" in self.path else {"id": folder.name, "sha": COMMIT}
        ).encode()
        self._start(200, len(body), {})
        self.wfile.write(body)

    def _send(self, path):
        hub, data, start = self.server, path.read_bytes(), 0
        if hub.honour_ranges:
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            data = data[start : last + 1]
        self._start(206 if hub.honour_ranges else 200, len(data), {})
        body = data[: hub.cut_after]
        hub.sent.append((path.name, start, start + len(body)))
        self.wfile.write(body[::-1] if hub.corrupt else body)
        if hub.stall and len(body) < len(data):
            hub.stalled.set()
            hub.released.wait(60)
