"""A stand-in for the hub on loopback, which can throttle, fail, stall, corrupt and mask hashes."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote

COMMIT = "c" * 40
HANG_UP = (None, {})
SIGN_IN_PAGE = (200, {"Content-Type": "text/html"})


class LocalHub(ThreadingHTTPServer):
    """Serves each folder `root/OWNER/NAME` as a repository. One called `gated` needs `token`."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commit = COMMIT
        self.named_commit = None  # What the API says in its place, and then cannot list.
        self.git_hash = hashlib.sha1
        self.token = "granted"
        self.mask_hashes = False
        self.asked = []  # The route of each request: search, revision, tree, resolve or cdn.
        self.faults = {}  # By route, the (status, headers) of its next answers.
        self.sent = []  # (file, start, stop)
        self.cut_after = None  # Bytes of an answer, after which it is dropped or stalls.
        self.stall = False
        self.corrupt = False
        self.honour_ranges = True
        self.longest_range = None
        self.align_ranges = 1  # A caching proxy may start at the block before.
        self.stalled = threading.Event()
        self.released = threading.Event()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""

    def describe(self, path, folder):
        data = path.read_bytes()
        entry = {
            "type": "file",
            "path": path.relative_to(folder).as_posix(),
            "size": len(data),
            "oid": self.git_hash(b"blob %d\0" % len(data) + data).hexdigest(),
        }
        if path.suffix != ".json":
            digest = "*" * 64 if self.mask_hashes else hashlib.sha256(data).hexdigest()
            entry["lfs"] = {"size": len(data), "oid": digest, "pointerSize": 130}
        return entry


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub = self.server
        parts = [unquote(part) for part in self.path.partition("?")[0].split("/")[1:]]
        route = "cdn" if parts[0] == "cdn" else "resolve"
        if parts[0] == "api":
            route = parts[4] if len(parts) > 2 else "search"
        hub.asked.append(route)
        if hub.faults.get(route):
            status, headers = hub.faults[route].pop(0)
            if status:
                self._answer(status, headers, b"<html>Not what was asked for</html>" * 9)
        elif route == "search":
            self._search(parse_qs(self.path.partition("?")[2])["search"][0])
        elif route == "cdn":
            self._send(hub.root.joinpath(*parts[1:3], *parts[5:]))
        elif route == "tree" and parts[5] == hub.named_commit:
            self._answer(404, {})
        elif route != "resolve":
            self._list(hub.root.joinpath(*parts[2:4]), route)
        elif parts[1] == "gated" and self.headers["Authorization"] != f"Bearer {hub.token}":
            self._answer(403, {"X-Error-Code": "GatedRepo"})
        elif self.command == "HEAD":
            self._tell_hash(hub.root.joinpath(*parts[:2], *parts[4:]))
        else:
            self._answer(302, {"Location": f"/cdn{self.path}"})

    def do_HEAD(self):
        self.do_GET()

    def _start(self, status, length, headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _answer(self, status, headers, body=b""):
        self._start(status, len(body), headers)
        if self.command != "HEAD":
            self.wfile.write(body)

    def _list(self, folder, route):
        if not folder.is_dir():
            self._answer(401, {})
            return
        found = {"id": folder.name, "sha": self.server.named_commit or self.server.commit}
        if route == "tree":
            paths = filter(lambda path: path.is_file(), folder.rglob("*"))
            found = [self.server.describe(path, folder) for path in paths]
        self._answer(200, {}, json.dumps(found).encode())

    def _search(self, text):
        found = [
            {"id": f"{path.parts[-3]}/{path.parts[-2]}", "config": json.loads(path.read_text())}
            for path in sorted(self.server.root.glob("*/*/config.json"))
        ]
        self._answer(200, {}, json.dumps([each for each in found if text in each["id"]]).encode())

    def _tell_hash(self, path):
        data = path.read_bytes()
        tag = f'"{hashlib.sha256(data).hexdigest()}"'
        self._start(200, len(data), {"X-Repo-Commit": self.server.commit, "X-Linked-Etag": tag})

    def _send(self, path):
        hub, data, start, headers = self.server, path.read_bytes(), 0, {}
        cut_after, stall = hub.cut_after, hub.stall
        if hub.honour_ranges:
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            if hub.longest_range and last + 1 - start > hub.longest_range:
                self._answer(400, {})
                return
            start -= start % hub.align_ranges
            headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
            data = data[start : last + 1]
        self._start(206 if hub.honour_ranges else 200, len(data), headers)
        body = data[:cut_after]
        hub.sent.append((path.name, start, start + len(body)))
        self.wfile.write(body[::-1] if hub.corrupt else body)
        if stall and len(body) < len(data):
            hub.stalled.set()
            hub.released.wait(60)
