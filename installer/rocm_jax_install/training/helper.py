"""Asks a module of `in_venv`, which runs in the generation's Python. One process answers many questions."""

import contextlib
import json
import subprocess
from collections.abc import Mapping
from pathlib import Path

from rocm_jax_install.base import console, process
from rocm_jax_install.base.errors import BadInput, Failure
from rocm_jax_install.env.activation import inside
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training.configs import Table

IN_VENV = Path(__file__).with_name("in_venv")
_REPLY = "@reply "


class Helper:
    def __init__(self, generation: Generation, module: str, environ: Mapping[str, str]) -> None:
        command = [str(generation.python), "-B", str(IN_VENV / "serve.py"), module, _REPLY]
        self._command, self._environ = inside(generation.env_script, command), environ
        self._child: subprocess.Popen[str] | None = None

    def start(self) -> "subprocess.Popen[str]":
        """Called early, it lets the imports overlap with other work."""
        self._child = self._child or subprocess.Popen(
            self._command,
            env=self._environ,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        return self._child

    def ask(self, request: Mapping[str, object], step: console.Step | None = None) -> Table:
        """Raises `BadInput` if the module refuses, and `Failure` if it breaks. `step` gets its output."""
        child, last_words = self.start(), "it ended without a word"
        assert child.stdin and child.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request, default=str), file=child.stdin, flush=True)
        for line in child.stdout:
            if line.startswith(_REPLY):
                reply: Table = json.loads(line.removeprefix(_REPLY))
                if "refusal" in reply:
                    raise BadInput(reply["refusal"], hint=reply["hint"])
                if "failure" in reply:
                    raise Failure(reply["failure"], hint=reply.get("hint"))
                return reply
            last_words = line.strip()[:300] or last_words
            if step:
                step.log(line.rstrip())
        self.close()
        raise Failure(last_words)

    def close(self) -> None:
        child, self._child = self._child, None
        if child and child.stdin:
            process.stop_group(child)
            with contextlib.suppress(OSError):
                child.stdin.close()
