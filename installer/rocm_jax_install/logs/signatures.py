"""The known failures of signatures.toml, and a quick way to tell which lines may show one."""

import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tomli

from rocm_jax_install.host import system
from rocm_jax_install.logs.reading import strip_colours

Role = Literal["cause", "effect", "symptom", "context"]

_HEX_DIGITS = b"0123456789abcdef"
_LETTERS_ONLY = bytes(byte if bytes([byte]).isalpha() else ord(" ") for byte in range(256))


@dataclass(frozen=True)
class Signature:
    """One entry of signatures.toml, which describes the fields."""

    id: str
    role: Role
    text: Sequence[str]
    title: str = ""
    fix: str = ""
    pattern: str = ""
    library: Literal["rocm", "system", None] = None
    needs: Sequence[str] = ()
    unless: Sequence[str] = ()
    fatal: bool = False

    def match(self, message: str) -> dict[str, str] | None:
        """The values for the title and the fix, if the message shows this signature."""
        found = any(text in message for text in self.text) and re.search(self.pattern, message)
        if not found:
            return None
        values = found.groupdict("")
        if self.library:
            if system.is_rocm_library(values["library"]) != (self.library == "rocm"):
                return None
            values["install"] = system.distribution().how_to_get(values["library"])
        return values


@dataclass(frozen=True)
class Catalogue:
    signatures: Sequence[Signature]
    harmless: re.Pattern[str]

    def __getitem__(self, id: str) -> Signature:
        return next(signature for signature in self.signatures if signature.id == id)


@functools.lru_cache(maxsize=256)
def is_known(message: str) -> bool:
    """Whether the message, taken alone, shows a known failure."""
    failures = (each for each in catalogue().signatures if each.role != "context" and not each.needs)
    matched = any(signature.match(message) is not None for signature in failures)
    return matched and not catalogue().harmless.search(message)


@functools.cache
def catalogue() -> Catalogue:
    data = tomli.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return Catalogue([Signature(**row) for row in data["signature"]], re.compile("|".join(data["harmless"])))


def shape_of(text: str) -> bytes:
    """The text without its numbers, addresses and hashes. Millions of lines share a few shapes."""
    return text.encode(errors="replace").translate(None, _HEX_DIGITS)


class Sieve:
    """Finds many texts in many lines at once.

    Searching for each text in turn costs a pass each. One pass over the words rules nearly all of them out.
    """

    def __init__(self, texts: Collection[str]) -> None:
        self._texts = []
        for text in texts:
            words = shape_of(text).translate(_LETTERS_ONLY).split()
            # Ranks that share a file run their lines together, which can glue something to the first word.
            self._texts.append((text, shape_of(text).decode(), frozenset(words[1:] if words[2:] else words)))
        self._words = frozenset[bytes]().union(*(words for _, _, words in self._texts))

    def sift(self, shapes: Sequence[bytes]) -> dict[bytes, set[str]]:
        """For each shape that holds any of the texts, which ones. It may name too many, never too few."""
        joined = strip_colours(b"\n".join(shapes).decode())
        present = self._words.intersection(joined.encode().translate(_LETTERS_ONLY).split())
        held = [(text, bare) for text, bare, words in self._texts if words <= present and bare in joined]
        found: dict[bytes, set[str]] = {}
        lines = joined.split("\n") if held else []
        for text, bare in held:
            for shape in [shape for shape, line in zip(shapes, lines, strict=True) if bare in line]:
                found.setdefault(shape, set()).add(text)
        return found
