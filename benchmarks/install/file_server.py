"""Usage: file_server.py FILE [CERTIFICATE KEY]

Serves one file cheaply. /TOTAL/EACH/NAME limits all connections, and each one, in MB/s.
"""

import http.server
import os
import re
import ssl
import sys
import threading
import time
from contextlib import suppress

PIECE = 1 << 18


class Pace:
    def __init__(self):
        self._free_at, self._turn = 0.0, threading.Lock()

    def wait(self, size, megabytes_per_second):
        if megabytes_per_second:
            with self._turn:
                # A little slack, as a link's buffers give.
                self._free_at = (
                    max(self._free_at, time.monotonic() - 0.02) + size / megabytes_per_second / 1e6
                )
                until = self._free_at
            time.sleep(max(0, until - time.monotonic()))


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    link = Pace()

    def setup(self):
        super().setup()
        self.own = Pace()

    def handle(self):
        with suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        total, each = map(int, self.path.split("/")[1:3])
        size = os.path.getsize(sys.argv[1])
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        start, end = (int(wanted[1]), int(wanted[2] or size - 1) + 1) if wanted else (0, size)
        self.send_response(206 if wanted else 200)
        if wanted:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
        self.send_header("Content-Length", end - start)
        self.send_header("ETag", f'"{size}"')
        self.end_headers()
        with open(sys.argv[1], "rb") as file:
            for offset in range(start, end, PIECE):
                count = min(PIECE, end - offset)
                self.link.wait(count, total)
                self.own.wait(count, each)
                if sys.argv[2:]:
                    self.connection.sendall(os.pread(file.fileno(), count, offset))
                else:
                    self.connection.sendfile(file, offset, count)


server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
if sys.argv[2:]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*sys.argv[2:])
    server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
