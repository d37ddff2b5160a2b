"""A loopback HTTP(S) server that imitates the Hugging Face hub and a package index, with fault injection."""

import hashlib
import ssl
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT_HASH = "c" * 40


class DownloadServer(ThreadingHTTPServer):
    """Serves `content` for every hub file, through a redirect as the hub does, and `pages` by their paths."""

    def __init__(self, content=b"", tls_context=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls_context:
            self.socket = tls_context.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls_context else 'http'}://127.0.0.1:{self.server_port}"
        self.content = content
        self.sha256 = hashlib.sha256(content).hexdigest()
        self.pages = {}
        self.chunk_size = 1000
        self.supports_ranges = True
        self.storage_url = "/storage"
        self.requested_offsets = []
        self.authorization_headers = []
        self.before_chunk = lambda path, offset: None
        """Called before each chunk is sent. It may block, or raise ConnectionError to drop the connection."""
        self.closed = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closed.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.authorization_headers.append(self.headers.get("Authorization"))
        if self.path.startswith("/mirror/"):  # A mirror redirects without the file's metadata.
            self.send_headers(307, {"Location": server.storage_url, "Content-Length": 0})
        elif "/resolve/" in self.path:
            metadata = {
                "X-Repo-Commit": COMMIT_HASH,
                "X-Linked-Size": len(server.content),
                "X-Linked-ETag": f'"{server.sha256}"',
                "X-Xet-Hash": "f" * 64,
            }
            self.send_headers(302, metadata | {"Location": server.storage_url, "Content-Length": 0})
        elif self.path == "/storage":
            self.send_content(server.content)
        elif self.path in server.pages:
            self.send_content(server.pages[self.path])
        else:
            self.send_headers(404, {"Content-Length": 0})

    do_HEAD = do_GET

    def send_content(self, content):
        server = self.server
        byte_range = self.headers.get("Range", "bytes=0-")
        start = int(byte_range.removeprefix("bytes=").removesuffix("-")) if server.supports_ranges else 0
        server.requested_offsets.append(start)
        content_type = "text/html" if self.path.endswith("/") else "application/octet-stream"
        self.send_headers(206 if start else 200, {"Content-Length": len(content) - start, "Content-Type": content_type})
        if self.command != "GET":
            return
        with suppress(OSError):
            for offset in range(start, len(content), server.chunk_size):
                server.before_chunk(self.path, offset)
                self.wfile.write(content[offset : offset + server.chunk_size])

    def send_headers(self, status_code, headers):
        self.send_response(status_code)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass


def create_certificate_authority(directory):
    """Return a new CA's certificate path, and a server context with a certificate for 127.0.0.1 that the CA signed."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
    for options in (
        f"-subj /CN={directory.name} -keyout ca.key -out ca.pem -addext keyUsage=critical,keyCertSign",
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE",
    ):
        subprocess.run((command + options).split(), cwd=directory, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "server.pem", directory / "server.key")
    return directory / "ca.pem", context
