"""Kills upgrades at random moments, and checks the environment after each. benchmarks/ runs it at length."""

import collections
import contextlib
import os
import random
import signal
import time
from pathlib import Path

from faults.trial import NOTES, fingerprint

RELEASES = ("v26.5", "v26.7")


def _descendants(pid):
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in map(int, (task / "children").read_text().split()):
                yield child
                yield from _descendants(child)


def kill_with_children(running):
    """As a scheduler does."""
    running.send_signal(signal.SIGSTOP)
    for pid in list(_descendants(running.pid)):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    running.kill9()


def run(site, expected, *, kills, seed, report=lambda outcomes: None):
    """`expected` maps each release to a clean install's fingerprint. Returns how often each outcome came."""
    chance, outcomes = random.Random(seed), collections.Counter()
    started = time.monotonic()
    site.install(release=RELEASES[0])
    duration = time.monotonic() - started
    notes = (site.prefix / "workspace/maxtext").resolve() / "notes.txt"
    notes.write_text(NOTES)
    while outcomes["old"] + outcomes["new"] < kills:
        old = site.record["release"]
        new = RELEASES[1 - RELEASES.index(old)]
        running, started = site.start(release=new), time.monotonic()
        deadline, aims_at_switch = started + chance.uniform(0, duration), chance.random() < 0.25
        # The switch lasts milliseconds, so some kills wait for the line that announces it.
        while running.poll() is None and (
            "the active one" not in running.output if aims_at_switch else time.monotonic() < deadline
        ):
            time.sleep(0.002)
        time.sleep(chance.uniform(0, 0.1) if aims_at_switch else 0)
        kill_with_children(running) if chance.random() < 0.5 else running.kill9()
        assert running.returncode in (0, -signal.SIGKILL), running.output
        if running.returncode == 0 or aims_at_switch:
            duration = time.monotonic() - started
        active = site.record["release"]
        assert fingerprint(site) == expected[active], running.output
        site.assert_works()
        assert notes.read_text() == NOTES
        outcomes["finished first" if running.returncode == 0 else "old" if active == old else "new"] += 1
        if active == new:
            # So that the next upgrade downloads and builds again.
            site.run("clean", "--unused-days=0", "--downloads")
        report(outcomes)
    site.install(release=RELEASES[1])
    assert fingerprint(site) == expected[RELEASES[1]]
    return outcomes
