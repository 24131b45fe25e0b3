"""The two ends of a log, for the report's page."""

import collections

from rocm_jax_install.base import console

_HEAD_LINES, _TAIL_LINES, _LINE_LENGTH = 300, 1200, 500


class Excerpt:
    def __init__(self) -> None:
        self.head: list[str] = []
        self.tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)
        self._lines = 0

    def add(self, block: str, count: int) -> None:
        """`block` holds `count` whole lines."""
        self._lines += count
        if room := min(_HEAD_LINES - len(self.head), count):
            *first, block = block.split("\n", room)
            self.head += [line[: 2 * _LINE_LENGTH] for line in first]
        last = block.rsplit("\n", _TAIL_LINES + 1)[-_TAIL_LINES - 1 : -1]
        self.tail += [line[: 2 * _LINE_LENGTH] for line in last]

    def __str__(self) -> str:
        """The whole of a short log, or the two ends of a long one, without secrets."""
        missing = self._lines - len(self.head) - len(self.tail)
        gap = [f"[... {missing:,} lines left out ...]"] if missing else []
        return "\n".join(map(_shortened, [*self.head, *gap, *self.tail]))


def _shortened(line: str) -> str:
    # Secrets go first: half of one would no longer be recognised.
    plain = console.plain(line)
    return plain if len(plain) <= _LINE_LENGTH else f"{plain[:_LINE_LENGTH]} [...]"
