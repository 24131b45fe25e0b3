"""The flags and variables that a job would run with, who set each, and whether jaxlib takes them."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install.base import process
from rocm_jax_install.health.machine import Machine, listed
from rocm_jax_install.host.preflight import Finding
from rocm_jax_install.logs.explain import explain_lines

RELEASE, SHELL = "the release", "your shell"
_XLA = "XLA_FLAGS"
# Parses the flags, and starts no backend.
_PARSE_FLAGS = "from jaxlib import xla_client; xla_client.CompileOptions()"


@dataclass(frozen=True)
class Setting:
    """A variable, or one flag of XLA_FLAGS."""

    name: str
    value: str
    set_by: str
    default: str | None


def _flags(text: str) -> list[tuple[str, str]]:
    try:
        words = shlex.split(text)
    except ValueError:
        words = text.split()
    return [(name, value) for name, _, value in (word.partition("=") for word in words)]


def effective(defaults: Mapping[str, str], env: Mapping[str, str]) -> list[Setting]:
    """`defaults` are the release's, which env.sh sets unless the shell already has."""
    values = {name: env[name] for name in defaults if name in env and name != _XLA}
    values |= dict(_flags(env.get(_XLA, "")))
    ours = {**defaults, **dict(_flags(defaults.get(_XLA, "")))}
    return [
        Setting(name, value, RELEASE if ours.get(name) == value else SHELL, ours.get(name))
        for name, value in values.items()
    ]


def check_settings(
    machine: Machine, defaults: Mapping[str, str], *, for_gpus: bool, installed: bool
) -> Iterator[Finding]:
    env = machine.env
    platforms = env.get("JAX_PLATFORMS")
    if for_gpus and platforms is not None and platforms.split(",")[0].strip() not in ("rocm", "gpu"):
        yield Finding(
            "error" if platforms and installed else "warning",
            "JAX_PLATFORMS puts the job on the CPU"
            if platforms
            else "JAX may fall back to the CPU in silence",
            "unset JAX_PLATFORMS, and source env.sh again.",
            evidence=machine.settings("JAX_PLATFORMS"),
        )
    on_gfx950 = any(gpu.arch == "gfx950" for gpu in machine.gpus)
    if on_gfx950 and env.get("RCCL_WARP_SPEED_AUTO", defaults.get("RCCL_WARP_SPEED_AUTO")) != "0":
        yield Finding(
            "warning",
            "RCCL's warp-speed mode gives NaN losses on gfx950",
            "export RCCL_WARP_SPEED_AUTO=0",
            evidence=machine.settings("RCCL_WARP_SPEED_AUTO") or ("RCCL_WARP_SPEED_AUTO is not set",),
        )
    flags = _flags(env.get(_XLA, ""))
    last = dict(flags)
    if beaten := [f"{name}={value} loses to ={last[name]}" for name, value in flags if last[name] != value]:
        message = f"{_XLA} sets a flag twice, and only the last counts"
        yield Finding("warning", message, "Keep one of each.", evidence=tuple(beaten))
    if _XLA in env and (lost := [name for name, _ in _flags(defaults.get(_XLA, "")) if name not in last]):
        yield Finding(
            "warning",
            f"Your {_XLA} replaces the release's, so AMD's tuning is lost",
            f'Source env.sh without it, then add yours: export {_XLA}="${_XLA} --your_flag"',
            evidence=(f"left out: {listed(lost, 3)}",),
        )
    if own := [each for each in effective(defaults, env) if each.set_by == SHELL]:
        evidence = tuple(
            f"{each.name}={each.value}" + ("" if each.default is None else f" (the release: {each.default})")
            for each in own
        )
        yield Finding(
            "note",
            "Your shell sets these, and wins over the release",
            "Unset any that you did not mean.",
            evidence=evidence,
        )


def check_xla_flags(python: Path, env: Mapping[str, str]) -> Iterator[Finding]:
    """Only jaxlib knows its flags, and it ends the process at one that it does not."""
    if not env.get(_XLA):
        return
    lines: list[str] = []
    command = [str(python), "-I", "-B", "-c", _PARSE_FLAGS]
    finished = process.run(command, env=env, timeout=60, check=False, on_line=lines.append)
    if rejection := next((found for found in explain_lines(lines) if found.id == "xla-flag"), None):
        fix = f"Remove or correct it in {_XLA}."
        yield Finding("error", rejection.title, fix, evidence=(rejection.evidence,))
    elif finished.returncode:
        evidence = tuple(finished.tail[-1:]) or (f"Python {finished.outcome}",)
        fix = "Run `rocm-jax-install audit --deep`."
        yield Finding("warning", f"jaxlib did not start, so {_XLA} was not checked", fix, evidence=evidence)
