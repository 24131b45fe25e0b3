"""Rewords a finding by what else its logs show, so that no fix asks for what is already there."""

from collections.abc import Sequence
from dataclasses import replace

from rocm_jax_install.base.console import plain
from rocm_jax_install.logs.findings import LogFinding
from rocm_jax_install.logs.log import Log
from rocm_jax_install.logs.signatures import catalogue


def refined(finding: LogFinding, logs: Sequence[Log]) -> LogFinding:
    """Where ranks show different values, those of the finding's own log count."""
    own_last = sorted(logs, key=lambda log: log.name == finding.file)
    shown = {seen.signature.id: seen.values for log in own_last for seen in log.scan.sightings.values()}
    for refinement in catalogue().refinements:
        is_about = finding.id in refinement.of or finding.component in refinement.of
        if is_about and refinement.given in shown:
            values = shown[refinement.given]
            title = plain(refinement.title.format_map(values)) or finding.title
            return replace(finding, title=title, fix=plain(refinement.fix.format_map(values)))
    return finding
