"""A reverse proxy on loopback that does TLS, strips a path, and tells the server of neither."""

import ssl
import subprocess
import threading
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.support import servers

PREFIX = "/ops/jobs"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if not self.path.startswith(f"{PREFIX}/"):
            return self.send_error(404)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name: value for name, value in self.headers.items() if name != "Host"}
        with closing(HTTPConnection(self.server.behind)) as connection:
            connection.request(self.command, self.path.removeprefix(PREFIX), body, headers)
            answer = connection.getresponse()
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                if name != "Transfer-Encoding":
                    self.send_header(name, value)
            self.end_headers()
            return self.wfile.write(answer.read())

    do_POST = do_GET


class WebProxy(ThreadingHTTPServer):
    def __init__(self, url, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.behind, self.url = (
            urlsplit(url).netloc,
            f"https://127.0.0.1:{self.server_port}{PREFIX}/",
        )
        key, certificate = folder / "proxy.key", folder / "proxy.crt"
        options = [
            "req",
            "-x509",
            "-nodes",
            "-newkey",
            "rsa:2048",
            "-days",
            "1",
            "-subj",
            "/CN=127.0.0.1",
        ]
        command = [servers.program("openssl"), *options, "-keyout", key, "-out", certificate]
        subprocess.run(command, check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """A browser drops its first connection, over the certificate."""

    def close(self):
        self.shutdown()
        self.server_close()
