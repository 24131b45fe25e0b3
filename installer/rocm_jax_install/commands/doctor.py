"""`doctor`: is this host fit?"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.commands import _nodes, _options


@click.command()
@_options.prefix_option
@click.option(
    "--release",
    metavar="NAME|FILE",
    help="The release to be fit for. [default: the prefix's own, else v26.5]",
)
@click.option("--cpu", is_flag=True, help="Short for --release cpu.")
@_options.rocm_option
@click.option("--arch", metavar="LIST", help="Check this host as one that installs for other nodes' GPUs.")
@click.option("--python", metavar="PATH", help="The interpreter that an install would use.")
@click.option(
    "--sysroot",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False),
    help="Read /sys, /proc and /dev under DIR, to look at a captured host.",
)
@click.option(
    "--report",
    metavar="FILE",
    type=click.Path(dir_okay=False),
    help="Also write a redacted .tar.gz to attach to a bug report.",
)
@click.option("--verbose", "-v", is_flag=True, help="Also list every flag and variable, and who set it.")
@_nodes.node_options
@_options.json_option
def command(
    prefix: str | None,
    release: str | None,
    cpu: bool,
    rocm: str | None,
    arch: str | None,
    python: str | None,
    sysroot: str | None,
    report: str | None,
    verbose: bool,
    as_json: bool,
    **where: Any,
) -> int:
    """Check that this host, and the prefix if there is one, are fit to train.

    Needs no root and no install, and changes nothing. Exits with 3 if the host is unfit, and with 1 if the
    environment is. With --nodes or --hosts, it runs on each node and shows where they differ.
    """
    from rocm_jax_install.health import presentation
    from rocm_jax_install.health.examination import examine
    from rocm_jax_install.health.machine import LIVE, captured_root
    from rocm_jax_install.health.subject import find_subject

    if cpu and release not in (None, "cpu"):
        raise BadInput("--cpu and --release name two releases")
    if nodes := _nodes.other_nodes(where):
        if sysroot or report or verbose:
            raise BadInput("--sysroot, --report and --verbose are for one host, not for --nodes or --hosts")
        named = _options.optional_prefix(prefix)
        if release and os.path.isfile(release):
            release = str(_options.absolute(release))
        passed = {
            "prefix": named and named.path,
            "release": "cpu" if cpu else release,
            "rocm": rocm,
            "arch": arch,
            "python": python,
        }
        if passed["release"]:
            nodes = replace(nodes, needs_gpus=passed["release"] != "cpu")
        elif active := named and named.active():
            nodes = _nodes.for_generation(nodes, active)
        return _nodes.compare(
            nodes, [f"--{name}={value}" for name, value in passed.items() if value], as_json
        )
    root = captured_root(_options.absolute(sysroot)) if sysroot else LIVE
    # A capture of another host has nothing to do with the prefix that this shell happens to use.
    place = _options.optional_prefix(prefix) if prefix or root == LIVE else None
    subject = find_subject(place, "cpu" if cpu else release, arch, python, rocm, on_this_host=root == LIVE)
    examination = examine(root, os.environ, subject)
    if as_json:
        console.emit_json(presentation.as_data(examination))
    else:
        console.emit(presentation.as_text(examination, verbose=verbose))
    if report:
        from rocm_jax_install.health.report import write_report

        names = write_report(Path(report), examination, place)
        console.say(f"Wrote {report}, with secrets masked. It holds: {', '.join(names)}.")
    return examination.exit_code
