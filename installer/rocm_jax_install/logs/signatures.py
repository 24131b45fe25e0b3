"""Loads the known messages from the `catalogue` folder, and matches one line against them."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import tomli

from rocm_jax_install.host import system
from rocm_jax_install.logs import status_codes
from rocm_jax_install.logs.search import TextSearch
from rocm_jax_install.logs.steps import Phase

Role = Literal["cause", "effect", "symptom", "unknown", "warning", "context"]

LONGEST_MESSAGE = 1500
STEP_TEXTS = (b"completed step", b"completed profiler", b'"learning/loss"')
TRACEBACK_HEADER = "Traceback (most recent call last)"
_FRAME_TEXT = '.py", line '
_RAISED = re.compile(r"\wError: ")
_FOLDER = Path(__file__).with_name("catalogue")


@dataclass(frozen=True)
class Signature:
    """One known message. catalogue/index.toml describes the fields."""

    id: str
    role: Role
    text: Sequence[str] = ()
    title: str = ""
    fix: str = ""
    pattern: str = ""
    library: Literal["rocm", "system", None] = None
    needs: Sequence[str] = ()
    unless: Sequence[str] = ()
    fatal: bool = True
    lasting: bool = False
    lead: bool = False
    stop: bool = False
    vague: bool = False
    retry: bool = False
    until: str | None = None
    after: Sequence[str] = ()
    frame: str = ""
    phase: Phase | None = None
    during: Mapping[Phase, str] = field(default_factory=dict)
    final: bool = False

    def match(self, message: str) -> dict[str, str] | None:
        """The values for the title and the fix, if the message shows this signature."""
        found = any(text in message for text in self.text) and re.search(self.pattern, message)
        if not found:
            return None
        # A pattern with several wordings numbers the groups that stand for one value: size, size2.
        values: dict[str, str] = {}
        for name, value in found.groupdict("").items():
            values[name.rstrip("23456789")] = values.get(name.rstrip("23456789")) or value
        if self.library:
            if system.is_rocm_library(values["library"]) != (self.library == "rocm"):
                return None
            values["install"] = system.distribution().how_to_get(values["library"])
        return values


@dataclass(frozen=True)
class Component:
    """A program or library that writes to logs, and what to try when its error is not a known one."""

    name: str
    pattern: str
    fix: str


@dataclass(frozen=True)
class Kind:
    """A class of error, such as shapes that do not fit, whose cause the message does not settle."""

    pattern: str
    title: str
    fix: str
    near: str = ""
    broad: bool = False


@dataclass(frozen=True)
class Refinement:
    """Other words for a finding. catalogue/refinements.toml describes the fields."""

    of: Sequence[str]
    given: str
    fix: str
    title: str = ""


@dataclass(frozen=True)
class Match:
    signature: Signature
    values: dict[str, str]
    message: str


@dataclass(frozen=True, eq=False)
class Catalogue:
    signatures: Sequence[Signature]
    harmless: re.Pattern[str]
    components: Sequence[Component] = ()
    errors: Mapping[str, Any] = field(default_factory=dict)
    kinds: Sequence[Kind] = ()
    refinements: Sequence[Refinement] = ()

    def __getitem__(self, id: str) -> Signature:
        return self._by_id[id]

    @functools.cached_property
    def search(self) -> TextSearch:
        """Finds every line that is worth reading."""
        others = (*self.errors["text"], *status_codes.TEXTS, TRACEBACK_HEADER, _FRAME_TEXT)
        return TextSearch([*self._places, *STEP_TEXTS, *map(str.encode, others)])

    def matches(self, message: str) -> Iterator[Match]:
        """The context that a message gives, and the failures that it may show, the most specific first."""
        named = status_codes.name_for_number(message[:LONGEST_MESSAGE])
        texts = self.search.first_offsets(f"{message}{named}".encode(errors="replace"))
        for place in sorted({place for text in texts for place in self._places.get(text, ())}):
            signature = self.signatures[place]
            excerpt = _excerpt(message, signature)
            values = signature.match(excerpt + named)
            if values is not None and (signature.role == "context" or not self.is_harmless(excerpt)):
                yield Match(signature, values, excerpt)

    def is_harmless(self, message: str) -> bool:
        """Words that are noise in a warning are a failure once they are raised."""
        noise = self.harmless.search(message)
        return bool(noise and not _RAISED.search(message, 0, noise.start()))

    def component(self, *lines: str) -> Component | None:
        """Whose words these are, going by the first line that tells."""
        pairs = ((line, each) for line in lines for each in self.components)
        return next((each for line, each in pairs if re.search(each.pattern, line)), None)

    def kind(self, error: str, *related: str, around: str = "") -> Kind | None:
        """The class of an error, which the lines that belong to it may tell better than it does."""
        lines = [line[:LONGEST_MESSAGE] for line in (error, *related)]
        kinds = [each for each in self.kinds if re.search(each.near, around)]
        specific = ((line, each) for line in lines for each in kinds if not each.broad)
        pairs = (*specific, *((lines[0], each) for each in kinds if each.broad))
        return next((each for line, each in pairs if re.search(each.pattern, line)), None)

    @functools.cached_property
    def _by_id(self) -> dict[str, Signature]:
        return {signature.id: signature for signature in self.signatures}

    @functools.cached_property
    def _places(self) -> dict[bytes, list[int]]:
        places: dict[bytes, list[int]] = {}
        for place, signature in enumerate(self.signatures):
            for text in signature.text:
                places.setdefault(text.encode(), []).append(place)
        return places


def is_known(message: str) -> bool:
    """Whether the message, taken alone, shows a known failure."""
    signatures = (match.signature for match in catalogue().matches(message))
    return any(each.role != "context" and not each.needs for each in signatures)


@functools.cache
def catalogue() -> Catalogue:
    index = _load("index")
    return Catalogue(
        [Signature(**row) for name in index["files"] for row in _load(name)["signature"]],
        re.compile("|".join(index["harmless"])),
        [Component(**row) for row in _load("components")["component"]],
        index["errors"],
        [Kind(**row) for row in _load("kinds")["kind"]],
        [Refinement(**row) for row in _load("refinements")["refinement"]],
    )


def _load(name: str) -> dict[str, Any]:
    return tomli.loads((_FOLDER / f"{name}.toml").read_text(encoding="utf-8"))


def _excerpt(message: str, signature: Signature) -> str:
    """The start of a long message and the part around the signature's text, so that patterns stay quick."""
    if len(message) <= LONGEST_MESSAGE:
        return message
    place = max(map(message.find, signature.text))
    if place < LONGEST_MESSAGE // 2:
        return message[:LONGEST_MESSAGE]
    return f"{message[:80]} ... {message[place - 200 : place + 400]}"
