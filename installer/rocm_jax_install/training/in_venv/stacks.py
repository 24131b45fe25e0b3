"""Lets the agent on this node ask the training process where it is. It needs no ptrace, and so no root.

A thread answers one signal, and disturbs nothing. It needs the GIL, so a second signal, which is for a
process that is stopped or keeps the GIL, has faulthandler write the stacks from C.
"""

import faulthandler
import json
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

ASK, FORCE = signal.SIGRTMAX - 3, signal.SIGRTMAX - 2


def _answer(path: Path) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while signal.sigwait([ASK]):
        if not (frame := sys._current_frames().get(threading.main_thread().ident or 0)):
            return
        frames = [
            f"{each.f_code.co_filename}:{line} in {each.f_code.co_name}"
            for each, line in traceback.walk_stack(frame)
        ]
        # It would keep the trainer's arrays alive.
        del frame
        threads = [each.name for each in threading.enumerate()]
        path.with_suffix(".new").write_text(json.dumps({"frames": frames, "threads": threads}))
        path.with_suffix(".new").rename(path)


def offer(folder: Path) -> None:
    """Call it before any thread starts, so that all of them leave the first signal to ours."""
    answer, dump = folder / "stack.json", folder / "stack.txt"
    signal.pthread_sigmask(signal.SIG_BLOCK, [ASK])
    threading.Thread(target=_answer, args=[answer], daemon=True).start()
    faulthandler.register(FORCE, os.open(dump, os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    contact = {"pid": os.getpid(), "thread": threading.get_ident(), "ask": ASK, "force": FORCE}
    (folder / "contact.json").write_text(json.dumps(contact | {"answer": str(answer), "dump": str(dump)}))
