"""`verify` on many nodes: the probe on each, then an all-reduce across those that passed."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rocm_jax_install.base import console, files
from rocm_jax_install.cluster import hosts, variables
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.session import Ending, Job, Node, Session, connect
from rocm_jax_install.cluster.variables import Settings
from rocm_jax_install.cluster.verdict import NodeReport, Verdict, judge
from rocm_jax_install.env.activation import inside, without_activation
from rocm_jax_install.host import gpus
from rocm_jax_install.install import verification
from rocm_jax_install.manifests.record import Check, Installed
from rocm_jax_install.python import site
from rocm_jax_install.state import prefix_lock
from rocm_jax_install.state.prefix import Generation, Prefix

# The nodes have just proved that they start, so they need not wait long for each other.
_MEETING_SECONDS = 120
RESULTS = "results.jsonl"
_LINKS_ONLY = {"kernels": False, "imports": ["jax"], "transformer_engine": False, "train": False}
_NETWORK = (
    *("NCCL_", "RCCL_", "GLOO_", "UCX_", "JAX_COORDINATOR_", "JAX_NUM_CPU_DEVICES", "no_proxy"),
    # Slurm gives a job its share of Slingshot through the last of these.
    *("FI_", "OFI_NCCL_", "HSA_FORCE_FINE_GRAIN_PCIE", "SLINGSHOT_"),
)


def devices_of(record: Installed, node: Node, settings: Settings) -> list[gpus.Gpu]:
    if record.platform == "cpu":
        count = settings.get("JAX_NUM_CPU_DEVICES")
        return [gpus.Gpu("cpu", None)] * (int(count.value) if count else verification.CPU_DEVICES)
    return variables.gpus_of(node, settings)


def _obstacle(record: Installed, node: Node, devices: Sequence[gpus.Gpu]) -> str | None:
    if "jax" not in record.stages:
        return "jax is not installed"
    if record.platform == "rocm" and (others := sorted({gpu.arch for gpu in devices} - set(record.arch))):
        return f"its GPUs are {', '.join(others)}, and the install is for {', '.join(record.arch)}"
    return None if devices else node.facts.gpu_obstacle or "the visibility variables hide every GPU"


def _job(record: Installed, node: Node, settings: Settings, spec: Mapping[str, Any], request: Nodes) -> Job:
    """From a clean shell, as on one node, but with what the network needs."""
    given = variables.values(settings)
    env = verification.clean_shell(record, node.scratch, given)
    env |= {
        name: value
        for name, value in (without_activation(node.facts.environment) | given).items()
        if name.startswith(_NETWORK) or name in request.variables
    }
    # The plugin finds the site's libfabric there.
    if node.facts.slingshot is not None and (libraries := node.facts.environment.get("LD_LIBRARY_PATH")):
        env["LD_LIBRARY_PATH"] = libraries
    return replace(probe_job(node, env, spec), clean=True)


def probe_job(node: Node, env: Mapping[str, str], spec: Mapping[str, Any], *mode: str) -> Job:
    probe = {f"probe/{path.name}": path.read_bytes() for path in verification.PROBE.glob("*.py")}
    command = [str(node.generation.python), "probe", *mode, "spec.json", RESULTS]
    return Job(
        inside(node.generation.env_script, command),
        env,
        node.scratch,
        files={**probe, "spec.json": json.dumps(spec).encode(), RESULTS: b""},
        collect=[RESULTS],
    )


def checks_of(endings: Iterable[Ending]) -> dict[int, list[Check]]:
    return {
        each.node.rank: verification.read_checks(each.files.get(RESULTS, ""), each.how) for each in endings
    }


def peers(settings: Settings, rank: int, count: int) -> dict[str, object]:
    """The `distributed` part of the probe's spec."""
    coordinator = settings["JAX_COORDINATOR_ADDRESS"].value
    return {"coordinator": coordinator, "processes": count, "rank": rank, "timeout": _MEETING_SECONDS}


def _probe(
    session: Session, jobs: Mapping[int, Job], timeout: int, *, together: bool
) -> dict[int, list[Check]]:
    results = session.run(jobs, together=together, timeout=timeout)
    first = results.first_failure
    return checks_of([first] if together and first else results.endings.values())


def _across(checks: list[Check]) -> Check:
    """The all-reduce across nodes, which comes last, or what kept the probe from getting there."""
    return next((check for check in checks if check.status == "failed"), checks[-1])


def verify(
    generation: Generation, request: Nodes, environ: Mapping[str, str], *, train: bool, timeout: int
) -> Verdict:
    record = generation.record()

    def spec(node: Node, devices: Sequence[gpus.Gpu]) -> dict[str, Any]:
        arch = [] if _obstacle(record, node, devices) else [gpu.arch for gpu in devices]
        ours = json.dumps(verification.probe_spec(generation, record, arch, train=train))
        # The node may hold this generation under another number.
        return dict(json.loads(ours.replace(f"{generation.path}/", f"{node.generation.path}/")))

    with connect(request, environ, generation, need_all=False) as session:
        nodes = session.nodes
        settings = variables.for_nodes(request, nodes, environ, record.platform)
        devices = {
            node.rank: devices_of(record, node, each) for node, each in zip(nodes, settings, strict=True)
        }
        jobs = {
            node.rank: _job(record, node, each, spec(node, devices[node.rank]), request)
            for node, each in zip(nodes, settings, strict=True)
        }
        with console.step("verify", f"checking {hosts.fold(node.name for node in nodes) or 'no node'}"):
            checks = _probe(session, jobs, timeout, together=False)
        reports = {}
        for node in nodes:
            own = devices[node.rank]
            result = verification.conclude(checks[node.rank], record.platform, _obstacle(record, node, own))
            reports[node.name] = NodeReport(own, result.model_copy(update={"host": node.name}))
        sound = [node for node in nodes if reports[node.name].verification.status == "passed"]
        across: dict[int, list[Check]] = {}
        if len(sound) > 1:
            jobs = {}
            for rank, each in enumerate(variables.for_nodes(request, sound, environ, record.platform)):
                node = sound[rank]
                joint = spec(node, devices[node.rank]) | _LINKS_ONLY
                joint["distributed"] = peers(each, rank, len(sound))
                jobs[node.rank] = _job(record, node, each, joint, request)
            with console.step("verify", f"all-reduce across {len(sound)} nodes"):
                across = _probe(session, jobs, timeout, together=True)
    return judge(
        reports,
        {node.name: _across(across[node.rank]) for node in nodes if node.rank in across},
        session.missing,
    )


def record_success(prefix: Prefix, generation: Generation, verdict: Verdict) -> None:
    """This completes an install from a login node. A failure may be one node's, and is not recorded."""
    if verdict.errors or not files.can_write(prefix.path):
        return
    result = next(iter(verdict.reports.values())).verification
    result = result.model_copy(update={"checks": [*result.checks, *filter(None, [verdict.all_reduce])]})
    record = generation.record()
    result = verification.with_drift(result, generation, record)
    if site.verdict(record, result.drift) != "passed":
        with prefix_lock.writing(prefix):
            verification.with_result(generation.record(), result).write(generation.record_path)
