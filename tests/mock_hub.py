"""A Hub on loopback that serves folders, records what it is asked, and fails where a test tells it to."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, models):
        """`models` maps OWNER/NAME to a folder."""
        super().__init__(("127.0.0.1", 0), Handler)
        self.models, self.url = models, f"http://127.0.0.1:{self.server_port}"
        self.faults = {}  # a pattern of "METHOD path", and a status, "drop" in mid-file or "hang up" before any reply
        self.sent = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        faults = (kind for where, kind in self.server.faults.items() if re.search(where, f"{self.command} {path}"))
        self.fault = next(faults, None)
        if self.fault == "hang up":
            return
        if isinstance(self.fault, int):
            return self.reply(self.fault)
        name, kind, rest = re.fullmatch(
            r"(?:/down)?(?:/api/models)?/([^/]+/[^/]+)/?([^/]*)/?[^/]*/?(.*)|.*", path
        ).groups()
        if not (folder := self.server.models.get(name)):
            return self.reply(404, code="RepoNotFound")
        files = {str(file.relative_to(folder)): file for file in folder.rglob("*") if file.is_file()}
        if kind == "tree":
            inside = {name: file for name, file in files.items() if name.startswith(rest)}
            entries = [
                {"type": "file", "path": n, "size": f.stat().st_size, "oid": "0" * 40} for n, f in inside.items()
            ]
            return self.reply(200, json.dumps(entries).encode())
        if kind != "resolve":
            about = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
            return self.reply(200, json.dumps(about).encode())
        if rest not in files:
            return self.reply(404, code="EntryNotFound")
        if self.command == "GET" and not self.fault:
            self.server.sent.append(f"{name}/{rest}")
        self.reply(200, files[rest].read_bytes())

    do_HEAD = do_GET  # noqa: N815

    def reply(self, status, body=b"", code=None):
        self.send_response(status)
        headers = {"Content-Length": len(body), "X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
        for name, value in (headers | ({"X-Error-Code": code} if code else {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if self.fault == "drop" else body)

    def log_message(self, *_):
        pass
