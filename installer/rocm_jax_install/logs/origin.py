"""Names the program or the library that an unknown error comes from."""

import re
from collections.abc import Sequence

from rocm_jax_install.logs.signatures import Component, catalogue

_PATH = re.compile(r"""[\s│]*(?:File "?)?([^\s":]+)""")
_INSTALLED = re.compile(r"(?:site|dist)-packages(/(\w+).*)")
_PYTHON_ITSELF = re.compile(r"/lib(?:64)?/python[\d.]+/|^<")
_NAMES = (
    re.compile(r"^([a-z]\w+)\.[\w.]*[A-Z]\w+(?::|$)"),  # An exception, with its module.
    re.compile(
        r"^(?:\S*/)?(?!error|fatal|warning)([a-z][\w.+-]+): (?:fatal )?(?:error|fatal)\b"
    ),  # A command.
)


def origin(lines: Sequence[str], frames: Sequence[str] = ()) -> Component | None:
    """Go by the error's own lines, and then by its traceback's frames, the innermost first."""
    if known := catalogue().component(*lines):
        return known
    name = None
    for frame in frames:
        path = found[1] if (found := _PATH.match(frame)) else ""
        installed = _INSTALLED.search(path)
        if not installed and _PYTHON_ITSELF.search(path):
            continue
        # The folders above an environment say nothing about a package in it.
        if known := catalogue().component(installed[1] if installed else path):
            return known
        name = name or (installed[2] if installed else path.rpartition("/")[2])
        if not installed:
            break  # A library further out, such as JAX, only called this script's function.
    name = name or next((named[1] for each in _NAMES if (named := each.search(lines[0]))), None)
    return Component(name, "", catalogue()["unknown"].fix) if name else None
