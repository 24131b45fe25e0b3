"""Usage: python hub.py FOLDER COMMAND...

Runs a command beside a Hugging Face Hub with one data set, owner/corpus. Its `main` has the files of FOLDER,
and its tag `v1` those of FOLDER/v1. The first download of each compressed file breaks off in the middle.
It answers only what huggingface_hub asks.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
FOLDERS = {COMMITS["main"]: Path(sys.argv[1]), COMMITS["v1"]: Path(sys.argv[1], "v1")}
ADDRESS = re.compile(r"(?:/api)?/datasets/owner/corpus(?:/(revision|resolve)/(\w+)(?:/(.+))?)?")
broken = set()


def look_up(path):
    """The status, the headers and the body."""
    if not (found := ADDRESS.fullmatch(path)):
        return 404, {"X-Error-Code": "RepoNotFound"}, b""
    commit = COMMITS.get(found[2] or "main", found[2])
    if commit not in FOLDERS:
        return 404, {"X-Error-Code": "RevisionNotFound"}, b""
    files = {each.name: each.read_bytes() for each in FOLDERS[commit].glob("*") if each.is_file()}
    if found[1] != "resolve":
        siblings = [{"rfilename": name, "size": len(content)} for name, content in files.items()]
        return 200, {}, json.dumps({"id": "owner/corpus", "sha": commit, "siblings": siblings}).encode()
    if (body := files.get(found[3])) is None:
        return 404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}, b""
    return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, body


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        status, headers, body = look_up(self.path.partition("?")[0])
        if rest := re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", "")):
            status, body = 206, body[int(rest[1]) :]
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        if self.path.endswith(".gz") and self.path not in broken and "download" not in sys.argv:
            broken.add(self.path)
            body = body[: len(body) // 2]
        self.wfile.write(body)

    do_GET = do_HEAD = answer

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
threading.Thread(target=server.serve_forever, daemon=True).start()
env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "*"}
sys.exit(subprocess.call(sys.argv[2:], env=os.environ | env))
