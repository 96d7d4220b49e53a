"""A hub on loopback, with the two routes that clserve uses."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

_ROUTE = re.compile(r"(/api/models)?/([^/]+/[^/]+)/(?:revision|resolve)/([^/]+)/?(.*)")


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.gated, self.downloads = {}, set(), []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, repo, files, branch="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions.setdefault(repo, {}).update(dict.fromkeys((branch, commit), (commit, files)))
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self._answer()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def _answer(self):
        route = _ROUTE.fullmatch(self.path.partition("?")[0])
        is_listing, repo, revision, file = route.groups() if route else [""] * 4
        if repo not in self.server.revisions:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if not (found := self.server.revisions[repo].get(unquote(revision))):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = found
        if is_listing:  # which is public even for a gated repository
            listing = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return 200, {}, json.dumps(listing).encode()
        if repo in self.server.gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if self.command == "GET":
            self.server.downloads.append(file)
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}, files[file]

    def log_message(self, *_):
        pass
