"""Brings one URL into a partial file: resumable, over several connections, and readable as it grows."""

import json
import os
import re
import threading
from collections.abc import Generator
from pathlib import Path

import requests
import urllib3

from rocm_jax_install.base import files, process
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.base.redact import public_url
from rocm_jax_install.base.text import MIB, format_size
from rocm_jax_install.fetching import writeback
from rocm_jax_install.fetching.network import ATTEMPTS, Network, refuse_web_page

LARGEST_DOWNLOAD = 200 * 10**9
_CONNECTIONS = 6
_PARALLEL_FROM = 32 * MIB
_RESUME_FROM = MIB // 4
_BLOCK = MIB
# TLS delivers 16 KiB at a time, too little to write and record. A stall loses at most this much.
_READ = MIB // 4


class Restart(Exception):
    """The bytes so far cannot be continued: the file changed, or the server ignores Range."""


def _validator(response: requests.Response) -> str | None:
    etag = response.headers.get("ETag", "W/")
    return response.headers.get("Last-Modified") if etag.startswith("W/") else etag


def _content_range(response: requests.Response) -> tuple[int, int] | None:
    """(first byte, size of the whole) of a partial response."""
    match = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
    return (int(match[1]), int(match[2])) if match and response.status_code == 206 else None


class Transfer:
    """Pieces are handed out in order, so the unbroken start of the file grows steadily.

    That start is what the reader gets, and what a later run resumes from: its length is kept in a side file.
    """

    def __init__(self, network: Network, url: str, partial: Path, step: Step, *, use_ranges: bool) -> None:
        self._network, self._url, self._partial, self._step = network, url, partial, step
        self._side_file = partial.with_suffix(".json")
        self._use_ranges = use_ranges
        self._changed = threading.Condition()
        self._stopped = False
        self._error: BaseException | None = None
        self._validator: str | None = None
        self._size: int | None = None
        self._unbroken = 0
        self._waiting: list[tuple[int, int]] = []
        # The end of each unfinished piece, to the next byte that it needs.
        self._positions: dict[int, int] = {}
        self._counted = [0, 0]

    def discard(self) -> None:
        self._side_file.unlink(missing_ok=True)
        self._partial.unlink(missing_ok=True)

    def blocks(self, *, read_once: bool = False) -> Generator[bytes]:
        """The whole file from its first byte, as it arrives. What is `read_once` need not stay in memory."""
        first = self._begin()
        self._file = os.open(self._partial, os.O_RDWR | os.O_CREAT, 0o666)
        self._side = os.open(self._side_file, os.O_WRONLY | os.O_CREAT, 0o666)
        position = 0
        try:
            os.ftruncate(self._file, self._unbroken)
            self._save_progress()
            self._start_workers(first)
            while end := self._wait_beyond(position):
                block = os.pread(self._file, min(_BLOCK, end - position), position)
                if position == 0:
                    refuse_web_page(self._url, "", block[:200])
                position += len(block)
                if read_once:
                    writeback.send_on(self._file, position - len(block), position)
                yield block
        finally:
            with self._changed:
                self._stopped = True
                os.close(self._file)
                os.close(self._side)
            if position != self._size:
                self._step.count(done=-self._counted[0], total=-self._counted[1])

    def _request(self, start: int, end: int | None) -> requests.Response:
        headers = {"Accept-Encoding": "identity"}
        if self._use_ranges:
            headers["Range"] = f"bytes={start}-{'' if end is None else end - 1}"
        if start and self._validator:
            headers["If-Range"] = self._validator
        return self._network.get(self._url, headers)

    def _continues(self, response: requests.Response, start: int) -> bool:
        return _content_range(response) == (start, self._size) and _validator(response) == self._validator

    def _begin(self) -> requests.Response:
        try:
            saved = json.loads(self._side_file.read_bytes())
            self._validator, self._size = saved["validator"], saved["size"]
            # Asking again for the last byte also shows whether a complete file is still current.
            start = max(0, min(saved["done"], self._partial.stat().st_size, self._size - 1))
        except (OSError, ValueError, KeyError, TypeError):
            start = 0
        start = start if self._validator and self._use_ranges and start >= _RESUME_FROM else 0
        response = self._request(start, None)
        if start and self._continues(response, start):
            self._step.note(f"resuming {public_url(self._url)} after {format_size(start)}")
            self._unbroken = start
        else:
            if start and response.status_code != 200:
                response.close()
                response = self._request(0, None)
            self.discard()
            length, ranged = response.headers.get("Content-Length", ""), _content_range(response)
            if ranged:
                self._size, self._validator = ranged[1], _validator(response)
            else:
                self._size, self._validator = int(length) if length.isdecimal() else None, None
        try:
            self._check(response)
        except Failure:
            response.close()
            raise
        return response

    def _check(self, response: requests.Response) -> None:
        shown = public_url(self._url)
        refuse_web_page(self._url, response.headers.get("Content-Type", ""), b"")
        if response.status_code == 416:
            raise Failure(f"{shown} is empty")
        remaining, free = (self._size or 0) - self._unbroken, files.free_bytes(self._partial)
        if remaining > LARGEST_DOWNLOAD:
            raise Failure(f"{shown} is larger than the limit of {format_size(LARGEST_DOWNLOAD)}")
        if remaining > free:
            raise Failure(
                f"No space for {shown}: it needs {format_size(remaining)}, "
                f"and {self._partial.parent} has {format_size(free)} free",
                hint="Free some space, or put the downloads elsewhere with --cache.",
            )

    def _start_workers(self, first: requests.Response) -> None:
        size = LARGEST_DOWNLOAD if self._size is None else self._size
        parallel = self._validator is not None and size - self._unbroken >= _PARALLEL_FROM
        # Small pieces keep the reader busy; large ones hide the latency of each request.
        piece = min(max(size // 128, 2 * MIB), 32 * MIB) if parallel else max(size, 1)
        pieces = [(start, min(start + piece, size)) for start in range(self._unbroken, size, piece)]
        self._positions = {end: start for start, end in pieces}
        self._waiting = pieces[:0:-1]
        self._counted = [self._unbroken, self._size or 0]
        self._step.count(done=self._unbroken, total=self._size or 0)
        if pieces:
            threading.Thread(target=self._work, args=(pieces[0], first), daemon=True).start()
        for _ in range(_CONNECTIONS - 1 if parallel else 0):
            threading.Thread(target=self._work, args=(None, None), daemon=True).start()

    def _wait_beyond(self, position: int) -> int:
        """The end of the unbroken start, once it lies beyond `position`; 0 at the end of the file."""
        with self._changed:
            while True:
                process.check_cancelled()
                if self._error:
                    raise self._error
                if self._unbroken > position:
                    return self._unbroken
                if not self._positions:
                    return 0
                self._changed.wait(0.1)

    def _work(self, piece: tuple[int, int] | None, response: requests.Response | None) -> None:
        try:
            while not self._stopped:
                with self._changed:
                    piece = piece or (self._waiting.pop() if self._waiting else None)
                if piece is None:
                    return
                self._fetch_piece(piece[1], response)
                piece = response = None
        except BaseException as error:
            with self._changed:
                self._error = self._error or error
                self._changed.notify_all()

    def _fetch_piece(self, end: int, response: requests.Response | None) -> None:
        failures = 0
        while end in self._positions and not self._stopped:
            start = self._positions[end]
            if response is None:
                if self._validator is None:
                    raise Restart("the connection broke, and the server cannot resume")
                response = self._request(start, end)
                if not self._continues(response, start):
                    response.close()
                    raise Restart("the file changed, or the server ignores Range")
            cause = self._drain(response, end)
            response = None
            failures = 1 if self._positions.get(end) != start else failures + 1
            if cause and failures >= ATTEMPTS:
                raise Failure(f"The download of {public_url(self._url)} keeps breaking off: {cause}")
            if cause:
                self._step.log(f"{cause}; trying again")
                process.cancelled.wait(0.25 * (2 ** (failures - 1) - 1))

    def _drain(self, response: requests.Response, end: int) -> str | None:
        """Write the response into its piece. Returns why it ended early, if it did."""
        with response:
            while end in self._positions and not self._stopped:
                try:
                    block = response.raw.read(min(_READ, end - self._positions[end]), decode_content=False)
                except (urllib3.exceptions.HTTPError, OSError) as error:
                    return "the connection stalled" if "timed out" in str(error) else "the connection broke"
                if not block and self._size is not None:
                    return "the connection closed early"
                self._write(block, end)
        return None

    def _write(self, block: bytes, end: int) -> None:
        with self._changed:
            if self._stopped:
                return
            position, rest = self._positions[end], memoryview(block)
            try:
                while rest:
                    written = os.pwrite(self._file, rest, position)
                    position, rest = position + written, rest[written:]
            except OSError as error:
                error.filename = str(self._partial)
                raise
            self._positions[end] = position
            if position == end or not block:
                del self._positions[end]
            self._unbroken = next(iter(self._positions.values()), self._size or position)
            self._save_progress()
            self._counted[0] += len(block)
            self._step.count(done=len(block))
            self._changed.notify_all()

    def _save_progress(self) -> None:
        # One short write in place, which only ever grows: a kill cannot tear it.
        state = {"format": 1, "validator": self._validator, "size": self._size, "done": self._unbroken}
        os.pwrite(self._side, json.dumps(state).ljust(512).encode(), 0)
