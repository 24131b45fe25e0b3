"""Every kind of failure, with its exit code. Only the command line prints them."""

import errno
from collections.abc import Sequence


class Problem(Exception):
    """What happened, the evidence, and what to do next."""

    exit_code = 1

    def __init__(self, summary: str, *, details: Sequence[str] = (), hint: str | None = None) -> None:
        super().__init__(summary)
        self.summary = summary
        self.details = list(details)
        self.hint = hint


class Failure(Problem):
    """A stage or a check failed."""


class BadInput(Problem):
    """The command line, or a file that it names, is wrong."""

    exit_code = 2


class UnfitHost(Problem):
    """This machine cannot do the job as it stands."""

    exit_code = 3


class Interrupted(BaseException):
    """A signal asked us to stop. Not an Exception, so that nothing swallows it by accident."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


class Cancelled(BaseException):
    """Raised in a worker thread when the run that it serves is ending."""


def from_os_error(error: OSError) -> Failure:
    """A Failure with a readable message for an OSError."""
    where = f": {error.filename}" if error.filename else ""
    summary = f"{error.strerror or error}{where}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return Failure(
            summary,
            hint="Free some space or quota (`rocm-jax-install clean` may help), "
            "or move the scratch folder with SRC_DIR or the downloads with --cache.",
        )
    return Failure(summary)


def did_you_mean(word: str, choices: Sequence[str]) -> str:
    """A hint for a misspelt name: the nearest choice, else all of them."""
    import difflib

    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"Choose from: {', '.join(choices)}."
