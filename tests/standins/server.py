"""Serves a world at `{server.url}/HOST/PATH`, and misbehaves on request."""

import hashlib
import io
import re
import shutil
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass, field
from email.utils import formatdate
from pathlib import Path
from urllib.parse import unquote

from . import git
from .archives import EPOCH, as_bytes, make_wheel
from .loopback import Handler, LoopbackServer
from .releases import DEFAULT_INDEX
from .view import View
from .world import location

GIT_PATH = re.compile(r"github\.com/([\w.-]+/[\w.-]+?)(?:\.git)?/(info/refs|git-upload-pack)")
PROXY_PAGE = b"<!DOCTYPE html>\n<html><head><title>Sign in</title></head><body>Sign in first.</body></html>\n"
HTML = {"Content-Type": "text/html"}
CHUNK_BYTES = 16384
WHOLE_REPLY_FAULTS = ("status", "html")
BODY_FAULTS = ("drop", "stall", "flip", "ignore_range")


@dataclass
class Fault:
    path: str
    kind: str
    times: int | None = None  # None: until `clear`.
    status: int = 503
    retry_after: int | str | None = None
    after: int = 0  # Bytes of the body that go out untouched.
    hits: int = 0
    reached: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)

    def release(self):
        self.released.set()

    def clear(self):
        self.times = 0
        self.release()


class Server(LoopbackServer):
    def __init__(self, world, tls=None):
        super().__init__(WorldHandler, tls)
        self.world = world
        self.view = View(world, Path(tempfile.mkdtemp(prefix="standin-server-")))
        self.index_url = self.local(DEFAULT_INDEX)
        self.mirror = f"https://={self.url}/"
        self.faults = []
        self.fault_lock = threading.Lock()
        self.bytes_per_second = None

    def __exit__(self, *error):
        self.clear_faults()
        super().__exit__(*error)
        shutil.rmtree(self.view.private)

    def local(self, url):
        """Where this server offers an upstream URL."""
        return f"{self.url}/{url.removeprefix('https://')}"

    def name_of(self, url):
        return location(url.removeprefix(f"{self.url}/"))

    def overlay(self, url, content):
        """Serve bytes, text or a Path's file at `url`."""
        self.view.removed.discard(self.name_of(url))
        self.view.overlays[self.name_of(url)] = as_bytes(content)

    def remove(self, url):
        """Stop serving a file, a project page or a repository."""
        self.view.removed.add(self.name_of(url))

    def restore(self, url):
        """Undo `overlay` and `remove`."""
        self.view.removed.discard(self.name_of(url))
        self.view.overlays.pop(self.name_of(url), None)

    def add_package(self, name, version, files=None, requires=(), index=DEFAULT_INDEX, **options):
        wheel = make_wheel(name, version, files, requires, **options)
        self.overlay(index + wheel.filename, wheel.data)
        return index + wheel.filename

    def add_commit(self, repo, release, files):
        """A commit on top of the release's own, on a new branch."""
        repository = self.view.writable_repository(repo)
        commit = git.commit(repository, "added", files, self.world.commit(repo, release))
        git.git(repository, "branch", "--force", f"added-{commit}", commit)
        return commit

    def move_branch(self, repo, branch, files=None):
        repository = self.view.writable_repository(repo)
        tip = git.git(repository, "rev-parse", f"refs/heads/{branch}").decode().strip()
        return git.commit(repository, branch, files or {"MOVED": f"from {tip}\n"}, tip)

    def throttle(self, bytes_per_second):
        """Limit each connection; None lifts the limit."""
        self.bytes_per_second = bytes_per_second

    def fault(self, path, kind, times=None, **details):
        """Misbehave on requests whose decoded path contains `path`."""
        if kind not in WHOLE_REPLY_FAULTS + BODY_FAULTS:
            raise ValueError(f"unknown fault {kind!r}")
        self.faults.append(Fault(path, kind, times, **details))
        return self.faults[-1]

    def clear_faults(self):
        for fault in self.faults:
            fault.clear()

    def take_fault(self, method, path):
        with self.fault_lock:
            for fault in self.faults:
                applies = fault.path in path and (method != "HEAD" or fault.kind in WHOLE_REPLY_FAULTS)
                if applies and (fault.times is None or fault.hits < fault.times):
                    fault.hits += 1
                    if fault.kind not in ("drop", "stall"):
                        fault.reached.set()
                    return fault
        return Fault(path, "none")


class WorldHandler(Handler):
    def do_GET(self):
        self.note_request()
        body = self.read_body()
        path, _, query = self.path.partition("?")
        name = unquote(path).lstrip("/")
        self.fault = self.server.take_fault(self.command, unquote(path))
        if self.fault.kind == "status":
            retry = {} if self.fault.retry_after is None else {"Retry-After": self.fault.retry_after}
            self.reply(self.fault.status, retry, b"")
        elif self.fault.kind == "html":
            self.reply(200, HTML, PROXY_PAGE)
        elif (match := GIT_PATH.fullmatch(name)) and (repository := self.server.view.repository(match[1])):
            self.reply_with_git(repository, match[2], query, body)
        elif (content := self.server.view.content(name)) is not None:
            self.reply_with_file(name, content)
        else:
            self.reply(403 if name.split("/")[0].endswith("repo.amd.com") else 404, {}, b"")

    do_HEAD = do_POST = do_GET

    def reply_with_git(self, repository, service, query, body):
        environment = git.ENVIRONMENT | {
            "GIT_PROJECT_ROOT": str(repository),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers["Git-Protocol"] or "",
            "PATH_INFO": f"/{service}",
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers["Content-Type"] or "",
            "HTTP_CONTENT_ENCODING": self.headers["Content-Encoding"] or "",
        }
        command = [
            "git",
            "-c",
            "uploadpack.allowAnySHA1InWant",
            "-c",
            "uploadpack.allowFilter",
            "http-backend",
        ]
        output = subprocess.run(command, input=body, env=environment, capture_output=True).stdout
        head, _, data = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        headers.pop("Content-Length", None)
        self.reply(int(headers.pop("Status", "200")[:3]), headers, data)

    def reply_with_file(self, name, content):
        if isinstance(content, Path):
            size, identity = content.stat().st_size, f"{content} {content.stat().st_mtime_ns}".encode()
        else:
            size, identity = len(content), content
        etag = hashlib.sha256(identity).hexdigest()[:32]
        # Other content has another date, so If-Range works with either validator.
        modified = formatdate(EPOCH + int(etag[:5], 16), usegmt=True)
        headers = {"ETag": f'"{etag}"', "Last-Modified": modified, "Accept-Ranges": "bytes"}
        headers |= HTML if name.endswith("/") else {"Content-Type": "application/octet-stream"}
        if self.headers["If-None-Match"] == headers["ETag"]:
            self.start_reply(304, headers)
            return
        status, start, end = 200, 0, size
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)|bytes=-(\d+)", self.headers["Range"] or "")
        unchanged = self.headers["If-Range"] in (None, headers["ETag"], modified)
        if wanted and unchanged and self.fault.kind != "ignore_range":
            first, last, suffix = wanted.groups()
            start = max(0, size - int(suffix)) if suffix else int(first)
            end = min(size, int(last) + 1) if last else size
            if start >= end:
                self.reply(416, {"Content-Range": f"bytes */{size}"}, b"")
                return
            status, headers["Content-Range"] = 206, f"bytes {start}-{end - 1}/{size}"
        with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
            file.seek(start)
            self.stream(status, headers, file, end - start)

    def reply(self, status, headers, data):
        self.stream(status, headers, io.BytesIO(data), len(data))

    def stream(self, status, headers, file, length):
        self.start_reply(status, headers | {"Content-Length": length})
        if self.command == "HEAD":
            return
        fault = self.fault
        if fault.kind in ("drop", "stall", "flip") and fault.after < length:
            self.send(file, fault.after)
            fault.reached.set()
            if fault.kind == "drop":
                self.close_connection = True
                return
            if fault.kind == "stall":
                fault.released.wait()
            else:
                self.send(io.BytesIO(bytes([file.read(1)[0] ^ 1])), 1)
        self.send(file, length - self.record.sent)

    def send(self, file, count):
        started, sent = time.monotonic(), 0
        rate = self.server.bytes_per_second
        while chunk := file.read(min(count - sent, CHUNK_BYTES if rate else 64 * CHUNK_BYTES)):
            sent += len(chunk)
            if rate:
                time.sleep(max(0, started + sent / rate - time.monotonic()))
            self.record.sent += len(chunk)
            self.wfile.write(chunk)
