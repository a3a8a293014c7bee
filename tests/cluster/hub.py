"""A stand-in for the Hugging Face hub on loopback, with as much of its API as a download needs."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)")


def _hash(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        found = _ROUTE.fullmatch(urlsplit(self.path).path)
        if not (found and (folder := self._find(found[1], found[3]))):
            self.send_error(404)
            return
        commit, files = _hash(bytes(folder)), sorted(folder.iterdir())
        if found[2] == "revision":
            siblings = [{"rfilename": file.name} for file in files]
            self._send(json.dumps({"id": found[1], "sha": commit, "siblings": siblings}).encode())
        elif found[2] == "tree":
            entries = [
                dict(type="file", path=f.name, size=f.stat().st_size, oid=_hash(f.read_bytes()))
                for f in files
            ]
            self._send(json.dumps(entries).encode())
        elif (file := folder / found[4]) in files:
            self._send_file(file.read_bytes(), commit)
        else:
            self.send_error(404)

    do_HEAD = do_GET

    def _find(self, repository, revision):
        for folder in (self.server.folder / repository).glob("*"):
            if revision in (folder.name, _hash(bytes(folder))):
                return folder
        return None

    def _send_file(self, data, commit):
        headers = {"ETag": f'"{_hash(data)}"', "X-Repo-Commit": commit}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            first, last = map(int, wanted.groups())
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            data = data[first : last + 1]
        self._send(data, 206 if wanted else 200, headers.items())

    def _send(self, body, status=200, headers=()):
        self.send_response_only(status)
        for name, value in [*headers, ("Content-Length", len(body))]:
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def running_hub(folder):
    """Serves the checkpoints in `folder`/OWNER/NAME/REVISION. Yields the port."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.folder = folder
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
