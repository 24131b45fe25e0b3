"""Usage: python hub.py FOLDER COMMAND...

Runs a command beside a Hugging Face Hub whose one data set, owner/corpus, has the files of FOLDER.
It answers only what the `datasets` library asks.
"""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FILES = {path.name: path.read_bytes() for path in Path(sys.argv[1]).iterdir()}
COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, status, headers = self.path.partition("?")[0], 200, {"X-Repo-Commit": COMMIT, "ETag": '"1"'}
        if "/owner/corpus" not in path:
            status, body, headers = 404, b"", {"X-Error-Code": "RepoNotFound"}
        elif re.search(r"/(tree|paths-info)/\w+$", path):
            listing = [{"type": "file", "path": name, "size": len(FILES[name]), "oid": "1"} for name in FILES]
            body = json.dumps(listing).encode()
        elif re.fullmatch(r"/api/datasets/owner/corpus(/revision/\w+)?", path):
            body = json.dumps({"id": "owner/corpus", "sha": COMMIT}).encode()
        elif (body := FILES.get(path.rpartition("/")[2])) is None:
            status, body, headers = 404, b"", {**headers, "X-Error-Code": "EntryNotFound"}
        elif wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            status, body = 206, body[int(wanted[1]) : int(wanted[2]) + 1]
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
threading.Thread(target=server.serve_forever, daemon=True).start()
env = {
    "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "no_proxy": "*",
}
sys.exit(subprocess.call(sys.argv[2:], env=os.environ | env))
