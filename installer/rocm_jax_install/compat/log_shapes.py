"""The released way of searching logs, which `logs.search` replaced."""

from collections.abc import Collection, Sequence


def shape_of(text: str) -> bytes:
    """The text without its numbers, addresses and hashes."""
    return text.encode(errors="replace").translate(None, b"0123456789abcdef")


class Sieve:
    def __init__(self, texts: Collection[str]) -> None:
        self._shapes = {text: shape_of(text) for text in texts}

    def sift(self, shapes: Sequence[bytes]) -> dict[bytes, set[str]]:
        """For each shape that holds any of the texts, which ones."""
        found = {shape: {text for text, bare in self._shapes.items() if bare in shape} for shape in shapes}
        return {shape: texts for shape, texts in found.items() if texts}
