"""One log, which may have been rotated into several files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rocm_jax_install.logs.reading import STDIN, read_blocks
from rocm_jax_install.logs.scan import Scan


class Log:
    """It is read once: a caller that needs its text takes `blocks()`, and the scan comes with them."""

    def __init__(self, path: Path, rank: int | None = None, earlier_pieces: Sequence[Path] = ()) -> None:
        self.path, self.rank = path, rank
        self.name = "stdin" if str(path) == STDIN else str(path)
        self.earlier_pieces = earlier_pieces
        self.scan = Scan()
        self._lines_in: dict[Path, int] = {}
        self._unread = self._read_pieces()

    def blocks(self) -> Iterator[bytes]:
        """The blocks of whole lines that have not been read yet, in UTF-8."""
        return map(self.scan.feed, self._unread)

    def read(self) -> "Log":
        """Scan whatever is left."""
        for _ in self.blocks():
            pass
        self.scan.finish()
        return self

    def locate(self, line: int) -> tuple[str, int]:
        """The file that holds a line of the log, and the line's number there."""
        for piece, count in self._lines_in.items():
            if line <= count:
                return str(piece), line
            line -= count
        return self.name, line

    def _read_pieces(self) -> Iterator[str]:
        for piece in self.earlier_pieces:
            self._lines_in[piece] = 0
            for block in read_blocks(piece):
                self._lines_in[piece] += block.count("\n")
                yield block
        yield from read_blocks(self.path)
