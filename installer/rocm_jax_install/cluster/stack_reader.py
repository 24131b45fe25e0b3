"""Asks the job on this node for its Python stack. This runs in the agent, with the standard library alone.

A job that offers one says how in `contact.json`. See `training/in_venv/stacks.py`.
"""

import json
import os
import re
import signal
import time
from pathlib import Path
from typing import Any

_WAIT_SECONDS = 2.0
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)', re.M)


def _state(pid: int) -> tuple[str, list[str]]:
    """The kernel's letter for its main thread, and the processor time that it has had."""
    fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(") ")[2].split()
    return fields[0], fields[11:13]


def _ask(contact: dict[str, Any]) -> dict[str, Any]:
    answer, deadline = Path(contact["answer"]), time.monotonic() + _WAIT_SECONDS
    answer.unlink(missing_ok=True)
    os.kill(contact["pid"], contact["ask"])
    while time.monotonic() < deadline:
        if answer.exists():
            return dict(json.loads(answer.read_bytes()))
        time.sleep(0.02)
    return {}


def _force(contact: dict[str, Any], is_stopped: bool) -> list[str]:
    """A stopped process runs only for as long as it takes to write."""
    dump, deadline = Path(contact["dump"]), time.monotonic() + _WAIT_SECONDS
    dump.write_bytes(b"")
    os.kill(contact["pid"], contact["force"])
    if is_stopped:
        os.kill(contact["pid"], signal.SIGCONT)
    # The main thread's comes last.
    stack, earlier = "", None
    while time.monotonic() < deadline and not (stack and stack == earlier):
        time.sleep(0.01)
        earlier, stack = stack, dump.read_text(errors="replace").partition(f"{contact['thread']:016x}")[2]
    if is_stopped:
        os.kill(contact["pid"], signal.SIGSTOP)
    return [f"{file}:{line} in {name}" for file, line, name in _FRAME.findall(stack.partition("\n\n")[0])]


def read(scratch: str, force: bool) -> dict[str, Any]:
    """The main thread's `frames`, innermost first, the names of the `threads`, and the process's `state`."""
    try:
        contact = json.loads(Path(scratch, "contact.json").read_bytes())
        before = _state(contact["pid"])
        if answer := _ask(contact):
            return answer
        after = _state(contact["pid"])
        state = {"T": "stopped", "D": "blocked"}.get(after[0]) if after == before else None
        return {"state": state, "frames": _force(contact, state == "stopped") if force else []}
    except (OSError, ValueError):
        return {}
