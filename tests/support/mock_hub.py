"""The Hugging Face hub's listing and download routes, served on loopback."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from hashlib import sha1, sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

_LISTING = re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Hub:
    def __init__(self, cache):
        self.cache, self.revisions = cache, {}
        self.requests = []  # of each, its path
        self.sent = {}  # bytes of each file, by name
        self.failing_listings = 0  # how many more to answer with a 404
        self.refused = {}  # a status and an error code, by repository or by file name
        self.honours_ranges = True
        self.awake = threading.Event()  # while clear, connections are accepted but not answered
        self.awake.set()

    def publish(self, repository, folder=None, files=(), branch="main"):
        """Commits a folder, and further files by name: bytes, a path, or None to leave one out."""
        named = {file.name: file for file in (folder.iterdir() if folder else ())} | dict(files)
        contents = {n: f if isinstance(f, bytes) else f.read_bytes() for n, f in named.items() if f}
        commit = sha1(f"{repository} {len(self.revisions)}".encode()).hexdigest()
        self.revisions |= {(repository, name): (commit, contents) for name in (commit, branch)}
        return commit

    def snapshot(self, repository, commit):
        return self.cache / f"models--{repository.replace('/', '--')}" / "snapshots" / commit

    def answer(self, path, byte_range, is_head):
        self.requests.append(path)
        if not (route := _LISTING.fullmatch(path) or _FILE.fullmatch(path)):
            return 404, {}, b""
        repository, revision, name = (*route.groups(), None)[:3]
        if refusal := self.refused.get(repository) or self.refused.get(name):
            return refusal[0], {"X-Error-Code": refusal[1]}, b""
        if (repository, "main") not in self.revisions:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if not (found := self.revisions.get((repository, revision or "main"))):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = found
        if name is None:
            self.failing_listings -= 1
            listed = {
                "id": repository,
                "sha": commit,
                "siblings": [{"rfilename": n} for n in files],
            }
            return 404 if self.failing_listings >= 0 else 200, {}, json.dumps(listed).encode()
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        status, body = 200, files[name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{sha256(body).hexdigest()}"'}
        if self.honours_ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", byte_range)):
            status, body = 206, body[int(asked[1]) : int(asked[2]) + 1]
            last = int(asked[1]) + len(body) - 1
            headers["Content-Range"] = f"bytes {asked[1]}-{last}/{len(files[name])}"
        if not is_head:
            self.sent[name] = self.sent.get(name, 0) + len(body)
        return status, headers, body


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, is_head = self.server.hub, self.command == "HEAD"
        hub.awake.wait()
        path = unquote(urlsplit(self.path).path)
        status, headers, body = hub.answer(path, self.headers.get("Range", ""), is_head)
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if is_head else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(cache, monkeypatch):
    """This process and its children use it, with an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub, url = Hub(cache), f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        for name, value in {
            "HF_ENDPOINT": url,
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.hub.awake.set()
            server.shutdown()
