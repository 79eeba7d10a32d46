"""One commit of one model, served on loopback as the Hugging Face hub serves it."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME, COMMIT = "toy/base", "c" * 40


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.broken, self.asked = {}, set(), []


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = self._content()
        self.send_response(404 if content is None else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", _oid(content or b""))
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        if self._file() not in self.server.broken:
            self.wfile.write(self._content() or b"")

    def _file(self):
        return unquote(urlsplit(self.path).path).partition(f"/resolve/{COMMIT}/")[2]

    def _content(self):
        self.server.asked.append(self._file() or self.path)
        files = self.server.files
        if self.path.startswith(f"/api/models/{NAME}/tree/"):
            tree = ({"path": name, "size": len(c), "oid": _oid(c)} for name, c in files.items())
            return json.dumps([entry | {"type": "file"} for entry in tree]).encode()
        if self.path.startswith(f"/api/models/{NAME}"):
            return json.dumps({"id": NAME, "sha": COMMIT}).encode()
        return files.get(self._file())

    def log_message(self, *_):
        pass


def _oid(content):
    return hashlib.sha1(content).hexdigest()
