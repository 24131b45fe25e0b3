"""Timing and printing."""

import os
import statistics
import subprocess
import time


def timed(command, **options):
    """Seconds for a command, begun with nothing of an earlier one still waiting to be written."""
    os.sync()
    started = time.monotonic()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return time.monotonic() - started


def spread(values, unit=""):
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"


def report(work, first, second, target=None):
    """`first` and `second` are (label, seconds of each round). The ratio is taken within each round."""
    ratios = [a / b for a, b in zip(first[1], second[1], strict=True)]
    print(f"{work}: {spread(ratios, 'x')}" + (f", target {target}" if target else ""))
    print(f"    {first[0]} {spread(first[1], ' s')} / {second[0]} {spread(second[1], ' s')}", flush=True)
