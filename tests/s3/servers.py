"""SeaweedFS on loopback, and a proxy in front of it through which a test meets each upload."""

import contextlib
import http.client
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY, SECRET, PORT = "tester", "not-a-secret", 8333


@contextlib.contextmanager
def seaweedfs(folder):
    identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [
        "-dir=.",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.volumeSizeLimitMB=256",
        "-volume.max=20",
    ]
    flags += ["-master.telemetry=false", "-s3", f"-s3.port={PORT}", "-s3.config=s3.json"]
    with open(folder / "log", "w") as log:
        server = subprocess.Popen([os.environ["WEED"], "server", *flags], cwd=folder, stdout=log, stderr=log)
    try:
        yield
    finally:
        server.kill()
        server.wait()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "PUT" and (status := self.server.on_upload(self.path)):
            self.send_error(status)
            return
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", PORT, timeout=60)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            data = response.read()
        self.server.answered.append((self.command, self.path))
        with contextlib.suppress(ConnectionError):  # The saver may have been killed.
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() not in ("content-length", "transfer-encoding"):
                    self.send_header(name, value)
            self.send_header("Content-Length", response.getheader("Content-Length", len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def proxy():
    """Its `on_upload(path)` may wait, and may return a status to answer with in the server's place."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.on_upload, server.answered = lambda path: None, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
