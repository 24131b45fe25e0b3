"""The names of sweeps, such as BS=4,PRECISION=FP8,SL=8192, and what they mean."""

import math
import re
from dataclasses import dataclass

from rocm_jax_install.base.errors import BadInput

DEFAULT = "default"
_KEYS = ("BS", "PRECISION", "SL")
_FORM = "A sweep looks like BS=4,PRECISION=FP8,SL=8192; any part may be left out."


@dataclass(frozen=True)
class Shape:
    """What a sweep varies. None: not stated."""

    batch_size: float | None = None
    precision: str | None = None
    sequence_length: int | None = None

    @property
    def name(self) -> str:
        parts = {"BS": self.batch_size, "PRECISION": self.precision, "SL": self.sequence_length}
        text = ",".join(f"{key}={value}" for key, value in parts.items() if value is not None)
        return text.upper() or DEFAULT

    def contradicts(self, other: "Shape") -> bool:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return any(None not in pair and pair[0] != pair[1] for pair in pairs)


def _parts(name: str) -> list[str]:
    return [part for part in re.sub(r"\s", "", name).upper().split(",") if part]


def canonical(name: str) -> str:
    """Equal for names that differ only in letter case, spaces or the order of their parts."""
    return ",".join(sorted(_parts(name)))


def slug(name: str) -> str:
    """The name as part of a file name."""
    return re.sub(r"[^a-z0-9.]+", "-", name.lower().replace("=", "")).strip("-.")[:80] or DEFAULT


def positive_number(text: str | None) -> float | None:
    """The number, as an int where it is whole. None for anything else."""
    try:
        value = float(text or "")
    except ValueError:
        return None
    if not (math.isfinite(value) and value > 0):
        return None
    return int(value) if value.is_integer() else value


def label(name: str) -> Shape:
    """What a name of either CVS layout says about its run. Never fails: the name may be free text."""
    parts = dict(part.partition("=")[::2] for part in _parts(name))
    length = positive_number(parts.get("SL") or parts.get("SEQLEN"))
    return Shape(
        positive_number(parts.get("BS") or parts.get("BATCH")),
        parts.get("PRECISION", "").lower() or None,
        length if isinstance(length, int) else None,
    )


def parse(name: str, source: str, *, strict: bool = False) -> Shape:
    """The settings that a name asks for. As in CVS, other parts are only labels, unless it is `strict`."""
    keys = [part.partition("=")[0] for part in _parts(name) if part != DEFAULT.upper()]
    for key in keys:
        if strict and (key not in _KEYS or keys.count(key) > 1):
            raise BadInput(f"{source}: in `{name}`, `{key}` is unknown or given twice", hint=_FORM)
    shape = label(",".join(part for part in _parts(name) if part.partition("=")[0] in _KEYS))
    if "BS" in keys and shape.batch_size is None:
        raise BadInput(f"{source}: in `{name}`, BS must be a number above 0", hint=_FORM)
    if "SL" in keys and shape.sequence_length is None:
        raise BadInput(f"{source}: in `{name}`, SL must be a whole number above 0", hint=_FORM)
    if strict and "PRECISION" in keys and shape.precision not in ("bf16", "fp8"):
        raise BadInput(f"{source}: in `{name}`, PRECISION must be BF16 or FP8")
    return shape
