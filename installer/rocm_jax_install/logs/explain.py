"""Says why a command failed, from the last lines of its output."""

from collections.abc import Iterable
from pathlib import Path

from rocm_jax_install.base.errors import Problem
from rocm_jax_install.base.process import CommandFailed
from rocm_jax_install.logs.conclusions import conclude
from rocm_jax_install.logs.findings import LogFinding
from rocm_jax_install.logs.log import Log

_MOST_ADVICE = 2


def explain_lines(lines: Iterable[str], name: str = "output") -> list[LogFinding]:
    """The findings in lines that are already in memory, such as the tail of a failed command."""
    log = Log(Path(name))
    log.scan.feed("".join(line.rstrip("\r\n") + "\n" for line in lines))
    log.scan.finish()
    return conclude([log], log.scan.planned_steps) if log.scan.lines else []


def add_causes(problem: Problem) -> None:
    """Add what is known about a failed command, or a failed check, to the details of its error."""
    lines = problem.finished.tail if isinstance(problem, CommandFailed) else problem.details
    for finding in [finding for finding in explain_lines(lines) if finding.known][:_MOST_ADVICE]:
        problem.details += [f"likely cause: {finding.title}", f"  {finding.fix}"]
