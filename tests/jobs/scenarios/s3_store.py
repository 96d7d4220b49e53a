"""A real SeaweedFS with the bucket `data`, and a proxy in front of it that fails as it is told to."""

import contextlib
import http.client
import json
import os
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from pyarrow import fs

from tests.support.workload import wait_until

PORT, KEY, SECRET = 8333, "tester", "not-much-of-a-secret"
ENDPOINT = f"http://127.0.0.1:{PORT}"

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
store = fs.S3FileSystem(
    access_key=KEY, secret_key=SECRET, endpoint_override=ENDPOINT, region="us-east-1", allow_bucket_creation=True
)


def start_server():
    home = Path(tempfile.mkdtemp())
    identity = {"name": "tester", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = ["-ip=127.0.0.1", f"-dir={home}", "-s3", f"-s3.config={home / 's3.json'}", "-master.telemetry=false"]
    flags += ["-master.volumeSizeLimitMB=16", "-volume.max=64", "-master.peers=none", "-s3.domainName=localhost"]
    return subprocess.Popen(["weed", "server", *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def wait_for(server):
    def is_up():
        assert server.poll() is None
        with contextlib.suppress(OSError):
            store.create_dir("data")
            put({"first": b"x" * 5000})
            return True

    wait_until(is_up)


def put(files):
    for name, content in files.items():
        with store.open_output_stream(f"data/{name}") as stream:
            stream.write(content)


def get(name):
    return store.open_input_file(f"data/{name}").read()


class Proxy(ThreadingHTTPServer):
    """`fault` takes a request. It gives None, a status and an error code, "lose the answer" or "cut the body"."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Request)
        self.fault = lambda request: None
        self.downloads = []  # the path and size of each
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        """A client may hang up."""


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self._body()
        if isinstance(fault := self.server.fault(self), tuple):
            text = f"<Error><Code>{fault[1]}</Code><Message>From the proxy</Message></Error>".encode()
            self._answer(fault[0], [("Content-Length", len(text))], text)
            return
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", PORT)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers), encode_chunked=self._is_chunked)
            answer = upstream.getresponse()
            content = answer.read()
        if self.command == "GET":
            self.server.downloads.append((self.path, len(content)))
        headers = [(name, value) for name, value in answer.getheaders() if name != "Transfer-Encoding"]
        headers += [("Content-Length", len(content))] * (answer.getheader("Content-Length") is None)
        self.close_connection = fault is not None
        if fault != "lose the answer":
            self._answer(answer.status, headers, content[: len(content) // 2] if fault else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    @property
    def _is_chunked(self):
        return self.headers["Transfer-Encoding"] == "chunked"

    def _body(self):
        if not self._is_chunked:
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *_):
        pass
