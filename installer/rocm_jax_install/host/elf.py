"""Reads what an ELF file asks of the dynamic loader."""

import collections
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.elffile import ELFFile

_WEAK = 2


@dataclass(frozen=True)
class Library:
    path: Path
    machine: str
    soname: str
    needed: Sequence[str]
    rpath: Sequence[str]
    runpath: Sequence[str]
    defines: frozenset[str]
    # The symbol versions that it requires, as (library, version).
    requires: Sequence[tuple[str, str]]
    # Its RUNPATH, else its RPATH, with $ORIGIN as it stands.
    written_path: Sequence[str] = ()


def _sections(elf: Any, kinds: Sequence[str]) -> dict[str, Any]:
    """`iter_sections` would parse every hash table, which takes seconds in a large library."""
    found = {}
    for index in range(elf.num_sections()):
        elf.stream.seek(elf["e_shoff"] + index * elf["e_shentsize"])
        if (kind := elf.structs.Elf_Shdr.parse_stream(elf.stream)["sh_type"]) in kinds:
            found[kind] = elf.get_section(index)
    return found


def read_library(path: Path) -> Library | None:
    """None if the file is absent, is no ELF file, or is cut short."""
    if not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as file:
            elf = ELFFile(file)
            sections = _sections(elf, ("SHT_DYNAMIC", "SHT_GNU_verdef", "SHT_GNU_verneed"))
            tags = collections.defaultdict(list)
            for tag in sections["SHT_DYNAMIC"].iter_tags() if "SHT_DYNAMIC" in sections else ():
                for kind in ("needed", "soname", "rpath", "runpath"):
                    if hasattr(tag, kind):
                        tags[kind].append(getattr(tag, kind))
            defined, required = (
                [(entry, list(names)) for entry, names in sections[kind].iter_versions()]
                if kind in sections
                else []
                for kind in ("SHT_GNU_verdef", "SHT_GNU_verneed")
            )
    except (OSError, ELFError, ConstructError, ValueError, OverflowError):
        return None
    rpath, runpath = (
        [
            re.sub(r"\$\{?ORIGIN\}?", lambda _: str(path.parent), e)
            for each in tags[kind]
            for e in each.split(":")
        ]
        for kind in ("rpath", "runpath")
    )
    return Library(
        path,
        f"{elf['e_machine']}/{elf.elfclass}",
        next(iter(tags["soname"]), path.name),
        tags["needed"],
        [] if runpath else rpath,
        runpath,
        frozenset(names[0].name for _, names in defined),
        [
            (entry.name, each.name)
            for entry, names in required
            for each in names
            if not each["vna_flags"] & _WEAK
        ],
        list(filter(None, ":".join(tags["runpath"] or tags["rpath"]).split(":"))),
    )
