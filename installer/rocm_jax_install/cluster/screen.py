"""Screens the nodes before a training: a GEMM and the free memory of each GPU, then one all-reduce."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rocm_jax_install.base import console
from rocm_jax_install.cluster import fabric, variables, verdict, verify
from rocm_jax_install.cluster.session import Job, Node, Results, Session
from rocm_jax_install.cluster.variables import Settings
from rocm_jax_install.manifests.record import Check, Installed, Verification

_SECONDS = 300
# So that RCCL says which network it chose.
_TELL_THE_NETWORK = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET", "NCCL_DEBUG_FILE": "/dev/stdout"}


@dataclass
class Screening:
    # By rank, what is wrong with the node itself.
    faulty: dict[int, str] = field(default_factory=dict)
    slow: dict[int, str] = field(default_factory=dict)
    # These two name the rank that showed it first, which need not be the cause.
    on_sockets: int | None = None
    broken_all_reduce: tuple[int, str] | None = None


def _job(record: Installed, node: Node, settings: Settings, mode: str, spec: Mapping[str, Any]) -> Job:
    """With the variables that the training will have."""
    env = variables.values(settings)
    if "distributed" in spec:
        env |= _TELL_THE_NETWORK
    whole = {"platform": record.platform, "compute": True, **spec}
    return replace(verify.probe_job(node, env, whole, mode), one_stream=True)


def _words(check: Check) -> str:
    return f"{check.name}{'' if check.device is None else f' on device {check.device}'}: {check.detail}"


def _faults(checks: Mapping[int, list[Check]]) -> dict[int, str]:
    failed = {
        rank: first
        for rank, each in checks.items()
        if (first := next((check for check in each if check.status == "failed"), None))
    }
    # A check that cannot run on any node says nothing of one. The training will name a real obstacle.
    if len(failed) == len(checks) and not any(check.metrics for check in failed.values()):
        console.warn(f"The nodes are not screened, as this failed on all of them: {_words(failed[0])}")
        return {}
    return {rank: _words(check) for rank, check in failed.items()}


def screen(
    session: Session, record: Installed, settings: Sequence[Settings], log: Callable[[Node, str], object]
) -> Screening:
    def run(jobs: Mapping[int, Job], *, together: bool) -> Results:
        return session.run(jobs, take, together=together, timeout=_SECONDS)

    def take(node: Node, _stream: str, line: str) -> None:
        log(node, line)
        if found.on_sockets is None and fabric.fell_back(node, variables.values(settings[node.rank]), line):
            found.on_sockets = node.rank

    def examine(nodes: Sequence[Node]) -> dict[int, list[Check]]:
        jobs = {
            node.rank: _job(record, node, settings[node.rank], "--screen", {"devices": counts[node.rank]})
            for node in nodes
        }
        return verify.checks_of(run(jobs, together=False).endings.values())

    def slow_nodes() -> dict[int, str]:
        reports = {
            str(node.rank): verdict.NodeReport(
                verify.devices_of(record, node, settings[node.rank]),
                Verification(status="passed", platform=record.platform, checks=checks[node.rank]),
            )
            for node in session.nodes
        }
        return {int(rank): text for rank, text in verdict.far_slower(reports).items()}

    found = Screening()
    counts = [int(each["GPUS_PER_NODE"].value) if "GPUS_PER_NODE" in each else None for each in settings]
    checks = examine(session.nodes)
    found.faulty = _faults(checks)
    if any(check.status == "failed" for each in checks.values() for check in each):
        return found
    # One slow measurement may be chance.
    if suspects := slow_nodes():
        checks |= examine([node for node in session.nodes if node.rank in suspects])
        found.slow = {rank: text for rank, text in slow_nodes().items() if rank in suspects}

    jobs = {}
    for node, own in zip(session.nodes, settings, strict=True):
        peers = verify.peers(own, node.rank, len(settings))
        jobs[node.rank] = _job(record, node, own, "--rank", {"distributed": peers})
    results = run(jobs, together=True)
    if first := results.first_failure:
        found.broken_all_reduce = (first.node.rank, f"it {first.how}")
        return found
    for rank, ending in sorted(results.endings.items(), reverse=True):
        if (outcome := json.loads(ending.files[verify.RESULTS]))["status"] == "failed":
            found.broken_all_reduce = (rank, outcome["detail"])
    return found
