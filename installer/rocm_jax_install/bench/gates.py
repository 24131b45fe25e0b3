"""The stages that come before any training: the RDMA check and the tokenizer."""

from collections.abc import Mapping
from pathlib import Path

from rocm_jax_install.bench.trainer import Trainer
from rocm_jax_install.cluster import hosts, variables
from rocm_jax_install.cluster.session import Job, Node, Session, grouped
from rocm_jax_install.env.activation import inside
from rocm_jax_install.health.network import DeviceChoice
from rocm_jax_install.report.result import Check

_FETCH_TOKENIZER = Path(__file__).with_name("on_node") / "fetch_tokenizer.py"
_FETCH_SECONDS = 900


def rdma_problem(ports: Mapping[str, float], wanted: str) -> str | None:
    """`ports` has the speed of each DEVICE:PORT, 0 if it is down. `wanted` is NCCL_IB_HCA."""
    choice = DeviceChoice.parse(wanted.replace(" ", ""))
    live = [port.split(":") for port, speed in ports.items() if speed]
    dead = [entry for entry in choice.entries if not any(choice.names(entry, *port) for port in live)]
    if dead and not choice.excludes:
        return f"{', '.join(dead)} of NCCL_IB_HCA is missing or down"
    if any(choice.takes(*port) for port in live):
        return None
    return "no RDMA port is up (NCCL_IB_DISABLE=1 uses TCP instead)"


def check_rdma(trainer: Trainer, session: Session) -> Check:
    settings = _variables(trainer, session)
    if all(each.get("NCCL_IB_DISABLE") == "1" for each in settings):
        return Check(name="RDMA ports", status="RECORD", detail="NCCL_IB_DISABLE=1: the nodes talk over TCP")
    if trainer.generation.record().platform == "cpu" and not any("NCCL_IB_HCA" in each for each in settings):
        return Check(name="RDMA ports", status="RECORD", detail="the cpu release talks over TCP")
    problems = {
        node.name: problem
        for node in session.nodes
        if (problem := rdma_problem(node.facts.rdma, settings[node.rank].get("NCCL_IB_HCA", "")))
    }
    if problems:
        return Check(name="RDMA ports", status="FAIL", detail="; ".join(grouped(problems)))
    names = hosts.fold(node.name for node in session.nodes)
    return Check(name="RDMA ports", status="PASS", detail=f"up on {names}")


def fetch_tokenizer(trainer: Trainer, session: Session) -> Check:
    """The first node goes ahead, so that on a shared file system the others find it there."""
    repository, folders = trainer.plan.suite.tokenizer, trainer.plan.tokenizer_folders
    settings, last_lines = _variables(trainer, session), {}

    def keep(node: Node, _stream: str, line: str) -> None:
        if line.strip():
            last_lines[node.rank] = line[:500]

    def job(node: Node, folder: str) -> Job:
        script = node.scratch / _FETCH_TOKENIZER.name
        command = inside(
            node.generation.env_script, [str(node.generation.python), str(script), repository, folder]
        )
        return Job(
            command, settings[node.rank], Path.cwd(), files={script.name: _FETCH_TOKENIZER.read_bytes()}
        )

    for folder in folders:
        for nodes in filter(None, (session.nodes[:1], session.nodes[1:])):
            jobs = {node.rank: job(node, folder) for node in nodes}
            if failed := session.run(jobs, keep, timeout=_FETCH_SECONDS).first_failure:
                detail = f"{repository} on {failed.node.name}: {last_lines.get(failed.node.rank, failed.how)}"
                return Check(name="tokenizer", status="FAIL", detail=detail)
    return Check(name="tokenizer", status="PASS", detail=f"{repository} is in {', '.join(folders)}")


def _variables(trainer: Trainer, session: Session) -> list[dict[str, str]]:
    """By rank, as a training would have them."""
    launcher, platform = trainer.launcher, trainer.generation.record().platform
    settings = variables.for_nodes(
        launcher.nodes, session.nodes, launcher.env, platform, trainer.plan.variables
    )
    return list(map(variables.values, settings))
