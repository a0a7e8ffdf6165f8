"""A hub on loopback, which serves the same commits under every hub id, and fails on request."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants


class MockHub:
    """Points huggingface_hub in this process at itself, and at the cache folder `cache`."""

    def __init__(self, cache, monkeypatch):
        self.cache = cache
        self.requests = []  # their paths
        self.closed = threading.Event()
        self._commits = {}
        self._refs = {}
        self._fault = None
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        url = f"http://127.0.0.1:{self._server.server_port}"
        # For a child process.
        self.environment = {
            "HF_ENDPOINT": url,
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "NO_PROXY": "127.0.0.1",
        }
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()

    def push(self, files, branch="main"):
        """`files` is a dict of bytes by path, or a folder, which is read at each request."""
        commit = hashlib.sha1(str(len(self._commits)).encode()).hexdigest()
        self._commits[commit] = files
        self._refs[branch] = commit
        return commit

    def fail(self, fault, where=""):
        """Has `fault(handler)` answer each request whose path holds `where`. None ends that."""
        self._fault = fault and (fault, where)

    def snapshot(self, repository, commit):
        return self.cache / f"models--{repository.replace('/', '--')}" / "snapshots" / commit

    def answer(self, handler):
        path = urlsplit(handler.path).path
        self.requests.append(path)
        if self._fault and self._fault[1] in f"{handler.command} {path}":
            self._fault[0](handler)
        else:
            self.answer_well(handler)

    def answer_well(self, handler):
        path = urlsplit(handler.path).path
        if "/resolve/" in path:
            revision, name = map(unquote, path.split("/resolve/")[1].split("/", 1))
            commit = self._refs.get(revision, revision)
            if commit not in self._commits:
                return handler.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
            if name not in self._files(commit):
                headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
                return handler.reply(404, headers=headers)
            body = self._files(commit)[name]
            headers = {"ETag": f'"{_etag(name, body)}"', "X-Repo-Commit": commit}
            return handler.reply(200, body, headers)
        if not path.startswith("/api/models/"):
            return handler.reply(404)

        _, _, revision = path.replace("/tree/", "/revision/").partition("/revision/")
        revision = unquote(revision) or "main"
        commit = self._refs.get(revision, revision)
        if commit not in self._commits:
            return handler.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        content = {"id": "any/model", "sha": commit}
        if "/tree/" in path:
            content = [_entry(name, body) for name, body in self._files(commit).items()]
        return handler.reply(200, json.dumps(content).encode())

    def _files(self, commit):
        files = self._commits[commit]
        return read_files(files) if isinstance(files, Path) else files


def read_files(folder, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def status(code, **headers):
    """A fault. An underscore in a header's name stands for a hyphen."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda handler: handler.reply(code, headers=headers)


def hang(handler):
    handler.server.hub.closed.wait()
    # The library would retry a dropped connection, and log that during later tests.
    with suppress(OSError):
        handler.reply(404)


def trickle(handler):
    """Sends a byte so often that no timeout for a read ends the wait."""
    handler.send_response(200)
    handler.send_header("Content-Length", str(10**9))
    handler.end_headers()
    with suppress(OSError):
        while not handler.server.hub.closed.wait(0.02):
            handler.wfile.write(b" ")


def hang_up(handler):
    handler.close_connection = True


def login_page(handler):
    handler.reply(200, b"<html>Sign in to use this network</html>", {"Content-Type": "text/html"})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.hub.answer(self)

    do_HEAD = do_GET

    def reply(self, code, body=b"", headers=None):
        self.send_response(code)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _git_hash(body):
    return hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()


def _etag(name, body):
    """As on the hub, weights are in LFS and go by their SHA-256."""
    return hashlib.sha256(body).hexdigest() if name.endswith(".safetensors") else _git_hash(body)


def _entry(name, body):
    entry = {"type": "file", "path": name, "size": len(body), "oid": _git_hash(body)}
    if name.endswith(".safetensors"):
        entry["oid"] = _git_hash(b"a pointer to " + body)
        entry["lfs"] = {"oid": _etag(name, body), "size": len(body), "pointerSize": 130}
    return entry
