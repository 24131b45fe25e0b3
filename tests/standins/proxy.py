"""A site's network: a forward proxy that reaches only loopback, and a private certificate authority."""

import http.client
import select
import socket
import socketserver
import subprocess
import threading
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from .loopback import Handler, LoopbackServer

HOP_HEADERS = ("connection", "content-length", "proxy-authorization", "proxy-connection", "transfer-encoding")


def relay(client, upstream):
    peers = {client: upstream, upstream: client}
    while True:
        for source in select.select(list(peers), [], [])[0]:
            if not (data := source.recv(65536)):
                return
            peers[source].sendall(data)


class Proxy(LoopbackServer):
    def __init__(self):
        super().__init__(ProxyHandler)


class ProxyHandler(Handler):
    def refuses(self, target):
        self.note_request()
        refused = target.hostname not in ("127.0.0.1", "localhost") or target.port is None
        if refused:
            self.start_reply(403, {"Content-Length": 0, "Connection": "close"})
        return refused

    def do_CONNECT(self):
        target = urlsplit(f"//{self.path}")
        if self.refuses(target):
            return
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", target.port)) as upstream:
            self.start_reply(200, {})
            relay(self.connection, upstream)

    def do_GET(self):
        target = urlsplit(self.path)
        if self.refuses(target):
            return
        headers = {name: value for name, value in self.headers.items() if name.lower() not in HOP_HEADERS}
        path = f"{target.path}?{target.query}" if target.query else target.path
        with closing(http.client.HTTPConnection("127.0.0.1", target.port)) as upstream:
            upstream.request(self.command, path, self.read_body() or None, headers)
            response = upstream.getresponse()
            relayed = {name: value for name, value in response.getheaders() if name not in ("Server", "Date")}
            self.start_reply(response.status, relayed)
            while data := response.read1(65536):
                self.record.sent += len(data)
                self.wfile.write(data)
            if response.length:  # The server dropped the connection.
                self.close_connection = True

    do_HEAD = do_POST = do_GET


@dataclass(frozen=True)
class Certificates:
    authority: Path
    tls: tuple[Path, Path]  # The certificate and its key, for `Server(world, tls=...)`.


def make_certificates(folder):
    """A new authority, and its certificate for 127.0.0.1 and localhost."""
    folder.mkdir(parents=True, exist_ok=True)

    def issue(name, extensions, *signer):
        command = ["openssl", "req", "-x509", "-config", "/dev/null", "-nodes", "-days", "2", *signer]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-subj", f"/CN=stand-in {name}"]
        command += ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        command += [word for extension in extensions for word in ("-addext", extension)]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    issue("authority", ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign"])
    extensions = ["subjectAltName=IP:127.0.0.1,DNS:localhost", "extendedKeyUsage=serverAuth"]
    issue("server", extensions, "-CA", "authority.pem", "-CAkey", "authority.key")
    return Certificates(folder / "authority.pem", (folder / "server.pem", folder / "server.key"))


class SocksProxy(socketserver.ThreadingTCPServer):
    """SOCKS 5 without a login. Whatever host is asked for, it connects to that port on loopback."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), SocksHandler)
        self.url, self.connections = f"socks5h://127.0.0.1:{self.server_address[1]}", 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class SocksHandler(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        read = self.rfile.read
        read(read(2)[1])
        self.wfile.write(b"\5\0")
        read(4 if read(4)[3] == 1 else read(1)[0])
        with socket.create_connection(("127.0.0.1", int.from_bytes(read(2), "big"))) as upstream:
            self.server.connections += 1
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            relay(self.connection, upstream)
