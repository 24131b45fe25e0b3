"""One archive to attach to a bug report. Its `host` folder is a capture that --sysroot reads."""

import io
import json
import re
import tarfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from rocm_jax_install.base import files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.redact import MASK, is_secret_name, redact
from rocm_jax_install.health import presentation
from rocm_jax_install.health.examination import Examination
from rocm_jax_install.health.machine import Machine
from rocm_jax_install.host import gpus, resources
from rocm_jax_install.state.prefix import Prefix

_FOLDER = "rocm-jax-report"
_MOST_LOGS, _LOG_TAIL_BYTES = 20, 200_000
_RELEVANT_VARIABLE = re.compile(
    r"(AMD|CK|CUDA|FI|GLOO|GPU|HIP|HSA|JAX|LD|LLVM|MASTER|MAXTEXT|NCCL|NVTE|OFI|PRIMUS|RCCL|ROC[A-Z]*)_.*"
    r"|(TF|UCX|XLA)_.*"
    r"|SLURM_(JOB_ID|JOB_NUM_NODES|NTASKS|PROCID|LOCALID)|(?i:\w+_proxy)|PATH|PYTHONPATH|LOADEDMODULES"
)
_CAPTURED = (
    "proc/meminfo",
    "proc/self/cgroup",
    "proc/self/limits",
    "proc/sys/kernel/numa_balancing",
    "proc/sys/kernel/osrelease",
    "sys/class/infiniband/*/ports/*/link_layer",
    "sys/class/infiniband/*/ports/*/rate",
    "sys/class/infiniband/*/ports/*/state",
    "sys/class/net/*/operstate",
    "sys/kernel/iommu_groups/0/type",
    "sys/module/amdgpu/initstate",
    "sys/module/amdgpu/version",
)
_PCI_FILES = ("vendor", "device", "current_compute_partition", "current_memory_partition")
_CGROUP_FILES = {
    "memory": ("memory.max", "memory.limit_in_bytes"),
    "cpu": ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    "pids": ("pids.max",),
}


def _capture(machine: Machine) -> Iterator[tuple[str, str]]:
    paths = [path for pattern in _CAPTURED for path in machine.glob(pattern)]
    for device in machine.glob("sys/bus/pci/devices/*"):
        paths += [device / name for name in _PCI_FILES if machine.read(device / "vendor") == gpus.AMD_VENDOR]
    for controller, names in _CGROUP_FILES.items():
        paths += [
            group / name for group in resources.cgroup_folders(controller, machine.root) for name in names
        ]
    for path in paths:
        if ".." not in (name := path.relative_to(machine.root)).parts and path.is_file():
            yield str(name), machine.read(path)
    for node in gpus.kfd_nodes(machine.root):
        for file in ("properties", "mem_banks/0/properties"):
            yield f"{gpus.TOPOLOGY}/{node.name}/{file}", machine.read(node / file)
    # Boot parameters and mount options can hold credentials, so only what the checks read is kept.
    words = machine.read("proc/cmdline").split()
    if words:
        yield "proc/cmdline", " ".join([MASK, *(w for w in words if re.match(r"\w*iommu|pci=|\S*amdgpu", w))])
    mounts = re.findall(r"^\S+ (\S+ \S+) (?:\S*\b(size=\w+))?", machine.read("proc/mounts"), re.M)
    yield "proc/mounts", "\n".join(f"{MASK} {place} {size or MASK}" for place, size in mounts)


def _variables(env: Mapping[str, str]) -> str:
    def shown(name: str) -> str:
        # A proxy may be given without a scheme, where `redact` would not know it for a URL.
        value = re.sub(r"[^/]*@", f"{MASK}@", env[name]) if name.lower().endswith("_proxy") else env[name]
        return MASK if is_secret_name(name) else value

    return "\n".join(f"{name}={shown(name)}" for name in sorted(env) if _RELEVANT_VARIABLE.fullmatch(name))


def _tail(path: Path) -> str:
    try:
        with path.open("rb") as file:
            cut = file.seek(max(0, path.stat().st_size - _LOG_TAIL_BYTES))
            text = file.read().decode(errors="replace")
    except OSError as error:
        return f"(unreadable: {error.strerror})"
    # Half a line could hold half a secret, which nothing would recognise.
    return text.partition("\n")[2] if cut else text


def write_report(target: Path, examination: Examination, prefix: Prefix | None) -> list[str]:
    """Write the archive, and return the names at its top."""
    machine, generation = examination.machine, examination.subject.generation
    records = [generation.record_path, generation.manifest_path] if generation else []
    logs = [path for path in prefix.logs.rglob("*.log") if path.is_file()] if prefix else []
    logs = sorted(logs, key=lambda path: path.stat().st_mtime)[-_MOST_LOGS:]
    members = {
        "doctor.json": json.dumps(presentation.as_data(examination), indent=2),
        "doctor.txt": presentation.as_text(examination, verbose=True),
    }
    members["variables.txt"] = _variables(machine.env)
    members |= {path.name: path.read_text(errors="replace") for path in records if path.is_file()}
    members |= {f"logs/{path.parent.name}/{path.name}": _tail(path) for path in logs}
    members |= {f"host/{name}": content for name, content in _capture(machine)}
    home = machine.env.get("HOME", "").rstrip("/")
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in members.items():
            content = re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w.-])", "~", content) if home else content
            data = (redact(content).rstrip("\n") + "\n").encode(errors="replace")
            member = tarfile.TarInfo(f"{_FOLDER}/{name}")
            member.size, member.mtime = len(data), int(time.time())
            archive.addfile(member, io.BytesIO(data))
    if not target.absolute().parent.is_dir():
        raise BadInput(f"--report: the folder {target.parent} does not exist")
    files.write_atomically(target, packed.getvalue())
    return list(dict.fromkeys(name.partition("/")[0] for name in members))
