"""An examination as text and as JSON."""

import re
import shlex
from dataclasses import asdict
from typing import Any

from rocm_jax_install import __version__
from rocm_jax_install.base.console import plain
from rocm_jax_install.base.text import format_size, format_table
from rocm_jax_install.health.examination import Examination
from rocm_jax_install.host import system
from rocm_jax_install.host.preflight import Finding

_OWN_COMMAND = re.compile(r"`rocm-jax-install (?!run|doctor)[^`]+")


def _fix(finding: Finding, examination: Examination) -> str | None:
    """Add --prefix to our own commands, so that they can be pasted."""
    if finding.missing and not finding.fix:
        return f"Have it installed: `{system.distribution().install_line([finding.missing])}`."
    if finding.fix and (generation := examination.subject.generation):
        option = f"--prefix {shlex.quote(str(generation.prefix.path))}"
        return _OWN_COMMAND.sub(lambda found: f"{found[0]} {option}", finding.fix)
    return finding.fix


def _whole_fix(finding: Finding, examination: Examination) -> str:
    """For readers of one finding, who do not see the administrator's block."""
    steps = "; ".join(line.removeprefix("# ") for line in finding.as_root)
    return " ".join(filter(None, [_fix(finding, examination), steps and f"For an administrator: {steps}"]))


def administrator_block(examination: Examination) -> list[str]:
    """Shell lines to forward, each group under the reason for it."""
    findings = [finding for _, finding in examination.findings]
    lines: list[str] = []
    if missing := [finding.missing for finding in findings if finding.missing]:
        lines += [
            f"# Missing: {', '.join(dict.fromkeys(missing))}",
            system.distribution().install_line(missing),
        ]
    for finding in findings:
        if new := [line for line in finding.as_root if line not in lines]:
            lines += [f"# {finding.message}", *new]
    return lines


def as_data(examination: Examination) -> dict[str, Any]:
    machine = examination.machine
    visible = set(map(id, machine.visible_gpus))
    return {
        "format": 1,
        "installer": __version__,
        "host": examination.host,
        "facts": examination.facts,
        "disks": [asdict(disk) for disk in examination.subject.disks],
        # A GPU's serial number stays out of what people paste into bug reports.
        "gpus": [
            {
                **{key: value for key, value in asdict(gpu).items() if key != "uuid"},
                "visible": id(gpu) in visible,
            }
            for gpu in machine.gpus
        ],
        "settings": [asdict(setting) | {"value": plain(setting.value)} for setting in examination.settings],
        "findings": [
            {
                "check": check,
                "severity": finding.severity,
                "message": plain(finding.message),
                "evidence": list(map(plain, finding.evidence or [finding.message])),
                "fix": _whole_fix(finding, examination),
                "needs_administrator": bool(finding.as_root or finding.missing),
            }
            for check, finding in examination.findings
        ],
        "administrator": administrator_block(examination),
    }


def as_text(examination: Examination, *, verbose: bool = False) -> str:
    rows = [["host", examination.host], *([k.replace("_", " "), v] for k, v in examination.facts.items())]
    rows += [
        [disk.use, f"{disk.path}: {format_size(disk.free_bytes)} free on {disk.file_system or 'unknown'}"]
        for disk in examination.subject.disks
    ]
    parts = [format_table(rows)]
    if verbose and examination.settings:
        rows = [[each.name, each.value, each.set_by] for each in examination.settings]
        parts.append(format_table([["SETTING", "VALUE", "SET BY"], *rows]))
    for _, finding in examination.findings:
        lines = [f"{finding.severity}: {finding.message}", *(f"  | {line}" for line in finding.evidence)]
        if fix := _fix(finding, examination):
            lines.append(f"  fix: {fix}{' See the lines for your administrator.' if finding.as_root else ''}")
        parts.append("\n".join(lines))
    if block := administrator_block(examination):
        parts.append(
            "\n".join([f"For your administrator, on {examination.host}:", "", *(f"  {x}" for x in block)])
        )
    severities = [finding.severity for _, finding in examination.findings]
    counts = [
        f"{count} {severity}{'s' if count > 1 else ''}"
        for severity in ("error", "warning")
        if (count := severities.count(severity))
    ]
    verdict = "Not fit to train" if "error" in severities else "Nothing found that stops a job"
    parts.append(f"{verdict}: {', '.join(counts)}." if counts else f"{verdict}.")
    if not examination.machine.is_live:
        parts[-1] += " This is a capture: its compilers, C libraries and disks were not checked."
    return plain("\n\n".join(parts))
