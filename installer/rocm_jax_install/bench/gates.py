"""The stages that come before any training: the RDMA check and the tokenizer."""

from collections.abc import Mapping
from pathlib import Path

from rocm_jax_install.bench.plan import Plan
from rocm_jax_install.cluster import hosts, variables
from rocm_jax_install.cluster.session import Job, Node, connect, grouped
from rocm_jax_install.env.activation import inside
from rocm_jax_install.report.result import Check
from rocm_jax_install.state.prefix import Generation

_FETCH_TOKENIZER = Path(__file__).with_name("on_node") / "fetch_tokenizer.py"
_FETCH_SECONDS = 900


def rdma_problem(ports: Mapping[str, float], wanted: str) -> str | None:
    """`ports` has each port's speed, 0 if it is down. `wanted` is NCCL_IB_HCA, in RCCL's syntax."""
    excludes, exact = wanted.startswith("^"), wanted.lstrip("^").startswith("=")
    entries = [entry.strip() for entry in wanted.lstrip("^=").split(",") if entry.strip()]

    def live(entry: str) -> list[str]:
        device, _, number = entry.partition(":")
        return [
            port
            for port, speed in ports.items()
            if speed
            and (port.startswith(f"{device}:") if exact else port.startswith(device))
            and (not number or port.endswith(f":{number}"))
        ]

    if not excludes and (dead := [entry for entry in entries if not live(entry)]):
        return f"{', '.join(dead)} of NCCL_IB_HCA is missing or down"
    usable = {port for port, speed in ports.items() if speed}
    if excludes:
        usable -= {port for entry in entries for port in live(entry)}
    return None if usable else "no RDMA port is up (NCCL_IB_DISABLE=1 uses TCP instead)"


def check_rdma(plan: Plan, generation: Generation, env: Mapping[str, str]) -> Check:
    platform = generation.record().platform
    with connect(plan.nodes, env, generation) as session:
        nodes = session.nodes
    settings = [
        variables.values(each)
        for each in variables.for_nodes(plan.nodes, nodes, env, platform, plan.variables)
    ]
    if all(each.get("NCCL_IB_DISABLE") == "1" for each in settings):
        return Check(name="RDMA ports", status="RECORD", detail="NCCL_IB_DISABLE=1: the nodes talk over TCP")
    if platform == "cpu" and not any("NCCL_IB_HCA" in each for each in settings):
        return Check(name="RDMA ports", status="RECORD", detail="the cpu release talks over TCP")
    problems = {
        node.name: problem
        for node, each in zip(nodes, settings, strict=True)
        if (problem := rdma_problem(node.facts.rdma, each.get("NCCL_IB_HCA", "")))
    }
    if problems:
        return Check(name="RDMA ports", status="FAIL", detail="; ".join(grouped(problems)))
    return Check(name="RDMA ports", status="PASS", detail=f"up on {hosts.fold(node.name for node in nodes)}")


def fetch_tokenizer(plan: Plan, generation: Generation, env: Mapping[str, str]) -> Check:
    """The first node goes ahead, so that on a shared file system the others find it there."""
    repository, last_lines = plan.suite.tokenizer, {}

    def keep(node: Node, _stream: str, line: str) -> None:
        if line.strip():
            last_lines[node.rank] = line[:500]

    with connect(plan.nodes, env, generation) as session:
        settings = variables.for_nodes(
            plan.nodes, session.nodes, env, generation.record().platform, plan.variables
        )

        def job(node: Node, folder: str) -> Job:
            script = node.scratch / _FETCH_TOKENIZER.name
            command = [str(node.generation.python), str(script), repository, folder]
            return Job(
                inside(node.generation.env_script, command),
                variables.values(settings[node.rank]),
                Path.cwd(),
                files={script.name: _FETCH_TOKENIZER.read_bytes()},
            )

        for folder in plan.tokenizer_folders:
            for nodes in filter(None, (session.nodes[:1], session.nodes[1:])):
                jobs = {node.rank: job(node, folder) for node in nodes}
                if failed := session.run(jobs, keep, timeout=_FETCH_SECONDS).first_failure:
                    cause = last_lines.get(failed.node.rank, failed.how)
                    return Check(
                        name="tokenizer", status="FAIL", detail=f"{repository} on {failed.node.name}: {cause}"
                    )
    return Check(
        name="tokenizer", status="PASS", detail=f"{repository} is in {', '.join(plan.tokenizer_folders)}"
    )
