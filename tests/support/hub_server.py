"""A stand-in for the Hugging Face hub on loopback, speaking its file protocol with real HTTP."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "c" * 40


class Hub:
    """Serves `folder/OWNER/REPOSITORY/FILE`, by way of a redirect as the hub does for large files."""

    def __init__(self, folder):
        self.folder = folder
        self.url = None
        self.requests = []
        self.bytes_sent = 0
        # Each download ends early after this many bytes, or waits there until `resume` is set.
        self.cut_after = self.pause_after = None
        self.resume = threading.Event()
        self.ignore_ranges = False
        # By file name: hashes and sizes to claim in place of the true ones.
        self.hashes, self.sizes = {}, {}

    def sha256(self, path):
        if path.name not in self.hashes:
            with path.open("rb") as file:
                self.hashes[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
        return self.hashes[path.name]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, address = self.server.hub, unquote(self.path.partition("?")[0])
        hub.requests.append((self.command, address))
        if match := re.fullmatch(r"/api/models/([^/]+/[^/]+)/tree/[^/]+", address):
            return self._list(hub.folder / match[1])
        match = re.fullmatch(r"(/cdn)?/([^/]+/[^/]+)/resolve/[^/]+/(.+)", address)
        if not match or not (path := hub.folder / match[2] / match[3]).is_file():
            return self._start(404, {"X-Error-Code": "EntryNotFound"})
        if match[1]:
            return self._send(hub, path)
        headers = {"X-Repo-Commit": COMMIT, "X-Linked-Etag": f'"{hub.sha256(path)}"'}
        headers["X-Linked-Size"] = hub.sizes.get(path.name, path.stat().st_size)
        # Another name for this server, since the client follows redirects within the hub itself.
        return self._start(
            302, headers | {"Location": f"{hub.url.replace('127.0.0.1', 'localhost')}/cdn{self.path}"}
        )

    def _start(self, status, headers):
        self.send_response(status)
        for name, value in ({"Content-Length": 0} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()

    def _list(self, folder):
        sizes = {
            str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()
        }
        body = json.dumps(
            [{"type": "file", "path": name, "size": size, "oid": COMMIT} for name, size in sizes.items()]
        ).encode()
        self._start(200, {"Content-Length": len(body)})
        self.wfile.write(body)

    def _send(self, hub, path):
        size = path.stat().st_size
        wanted = (
            None if hub.ignore_ranges else re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        )
        start, end = (int(wanted[1]), int(wanted[2]) + 1) if wanted else (0, size)
        self._start(206 if wanted else 200, {"Content-Length": end - start})
        with path.open("rb") as file, suppress(ConnectionError):
            file.seek(start)
            while block := file.read(min(1 << 16, end - file.tell())):
                hub.bytes_sent += len(block)
                self.wfile.write(block)
                if hub.cut_after and file.tell() - start >= hub.cut_after:
                    return
                if hub.pause_after and file.tell() - start >= hub.pause_after:
                    hub.resume.wait()


@contextmanager
def serve_hub(folder):
    hub = Hub(folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub, hub.url = hub, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield hub
        finally:
            hub.resume.set()
            server.shutdown()
