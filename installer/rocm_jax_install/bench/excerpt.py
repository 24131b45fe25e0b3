"""The two ends of a log, for the report's page."""

import collections

from rocm_jax_install.base import console

_HEAD_LINES, _TAIL_LINES, _LINE_LENGTH = 300, 1200, 500


class Excerpt:
    """Give it a log in large blocks of whole lines. Of very long lines, the tail holds fewer."""

    def __init__(self) -> None:
        self.head: list[str] = []
        # The last block may be a single line, and the one before it short.
        self._latest: collections.deque[bytes] = collections.deque(maxlen=3)

    def add(self, block: bytes) -> None:
        if room := _HEAD_LINES - len(self.head):
            *first, block = block.split(b"\n", room)
            self.head += _cut(first)
        self._latest.append(block)

    @property
    def tail(self) -> list[str]:
        return _cut(b"".join(self._latest).rsplit(b"\n", _TAIL_LINES + 1)[-_TAIL_LINES - 1 : -1])

    def text(self, line_count: int) -> str:
        """The whole of a short log, or the two ends of a long one, without secrets."""
        tail = self.tail
        missing = line_count - len(self.head) - len(tail)
        gap = [f"[... {missing:,} lines left out ...]"] if missing > 0 else []
        return "\n".join(map(_shortened, [*self.head, *gap, *tail]))


def _cut(lines: list[bytes]) -> list[str]:
    return [line[: 4 * _LINE_LENGTH].decode(errors="replace") for line in lines]


def _shortened(line: str) -> str:
    # Secrets go first: half of one would no longer be recognised.
    plain = console.plain(line)
    return plain if len(plain) <= _LINE_LENGTH else f"{plain[:_LINE_LENGTH]} [...]"
