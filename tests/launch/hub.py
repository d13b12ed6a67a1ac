"""A hub on loopback with one model, whose commits and faults a test chooses."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MODEL = "acme/small"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main = {}, None
        self.fetched = []
        self.status = None  # What every request gets.
        self.weights = "sent"  # Or "cut" or "stalled", half way.
        self.after_fetch = lambda name: None
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def push(self, files):
        self.main = f"{len(self.commits) + 1:040x}"
        self.commits[self.main] = files
        return self.main


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if hub.status:
            return self._reply(hub.status)
        if MODEL not in path:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        verb, revision, name = (*path.partition(MODEL)[2].split("/", 3)[1:], "", "", "")[:3]
        commit = hub.main if revision in ("", "main") else revision
        if (files := hub.commits.get(commit)) is None:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        if verb == "tree":
            tree = [{"type": "file", "path": key, "size": len(data), "oid": _etag(data)} for key, data in files.items()]
            return self._reply(200, body=json.dumps(tree).encode())
        if verb != "resolve":
            info = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": key} for key in files]}
            return self._reply(200, body=json.dumps(info).encode())
        if name not in files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if span := self.headers.get("Range", "").removeprefix("bytes="):
            first, last = span.split("-")
            if last:  # A download that resumes gives no end, and gets the whole file again.
                return self._reply(206, body=files[name][int(first) : int(last) + 1])
        if self.command == "GET":
            hub.fetched.append(name)
            hub.after_fetch(name)
        fate = hub.weights if name.endswith((".safetensors", ".gguf")) else "sent"
        return self._reply(200, {"X-Repo-Commit": commit, "ETag": _etag(files[name])}, files[name], fate)

    do_HEAD = do_CONNECT = do_GET

    def _reply(self, status, headers=None, body=b"", fate="sent"):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body if fate == "sent" else body[: len(body) // 2])
            if fate == "stalled":
                self.server.closing.wait(60)

    def log_message(self, *_):
        pass


def _etag(data):
    return hashlib.sha1(data).hexdigest()
