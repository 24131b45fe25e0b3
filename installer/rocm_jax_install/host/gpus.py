"""Finds the AMD GPUs, from the kernel's KFD topology or from rocminfo."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install.base import process
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.host import gpu_models

AMD_VENDOR = "0x1002"
TOPOLOGY = "sys/class/kfd/kfd/topology/nodes"
VISIBILITY_VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Gpu:
    """One device as the runtime sees it: a whole GPU, one partition, or one of an MI250X's two dies."""

    arch: str
    model: str | None
    compute_units: int | None = None
    memory_bytes: int | None = None
    render_minor: int | None = None
    uuid: str | None = None
    # Its PCI domain, bus and device, which the partitions of one card share.
    pci: str | None = None


def read_properties(path: Path) -> dict[str, int]:
    """A KFD file's `key number` lines. Nothing, if it is not ours to read."""
    try:
        text = path.read_text(errors="replace")
    except OSError:
        return {}
    return {key: int(value) for key, value in re.findall(r"^\s*(\w+)[ \t]+([0-9]{1,20})\s*$", text, re.M)}


def target_name(version: int) -> str:
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"


def _pci_address(domain: int, location: int | None) -> str | None:
    """The driver numbers the partitions in the low three bits, the PCI function."""
    return f"{domain:04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}" if location else None


def kfd_nodes(root: Path = Path("/")) -> list[Path]:
    """A capture may hold just the topology's `nodes` folder."""
    folder = root / ("nodes" if root != Path("/") and (root / "nodes").is_dir() else TOPOLOGY)
    return sorted((node for node in folder.glob("*") if node.name.isdecimal()), key=lambda n: int(n.name))


def from_kfd(root: Path = Path("/")) -> list[Gpu]:
    gpus = []
    for node in kfd_nodes(root):
        facts = read_properties(node / "properties")
        if not facts.get("simd_count"):
            continue
        compute_units = facts["simd_count"] // (facts.get("simd_per_cu") or 4)
        model = gpu_models.by_device_id(facts.get("device_id"), compute_units)
        version = facts.get("gfx_target_version")
        gpus.append(
            Gpu(
                arch=target_name(version) if version else model.arch if model else "unknown",
                model=model.name if model else None,
                compute_units=compute_units,
                memory_bytes=read_properties(node / "mem_banks/0/properties").get("size_in_bytes"),
                render_minor=facts.get("drm_render_minor"),
                uuid=f"GPU-{facts['unique_id']:016x}" if facts.get("unique_id") else None,
                pci=_pci_address(facts.get("domain", 0), facts.get("location_id")),
            )
        )
    return gpus


def from_rocminfo(text: str) -> list[Gpu]:
    gpus = []
    for agent in re.split(r"^\s*Agent \d+\s*$", text, flags=re.M)[1:]:
        # The first of a repeated key is the agent's own; later ones describe its ISAs.
        facts = dict(reversed(re.findall(r"^\s*([A-Z][\w ]*):[ \t]*(.*?)\s*$", agent, re.M)))
        if facts.get("Device Type") == "GPU" and "Name" in facts:
            chip, units = (re.match(r"\d+", facts.get(key, "")) for key in ("Chip ID", "Compute Unit"))
            compute_units = int(units[0]) if units else None
            model = gpu_models.by_device_id(int(chip[0]) if chip else None, compute_units)
            model = model or gpu_models.by_name(facts.get("Marketing Name", ""))
            name = model.name if model else None
            gpus.append(Gpu(facts["Name"], name, compute_units, uuid=facts.get("Uuid")))
    return gpus


def detect(env: Mapping[str, str]) -> list[Gpu]:
    """Every GPU of this machine, whatever the visibility variables say."""
    gpus = from_kfd()
    rocminfo = shutil.which("rocminfo", path=env.get("PATH"))
    if rocminfo and (not gpus or any(gpu.arch == "unknown" for gpu in gpus)):
        lines: list[str] = []
        unfiltered = {name: value for name, value in env.items() if name not in VISIBILITY_VARIABLES}
        process.run([rocminfo], env=unfiltered, timeout=30, check=False, on_line=lines.append)
        gpus = from_rocminfo("\n".join(lines)) or gpus
    return gpus


def selected(gpus: Sequence[Gpu], listing: str | None, *, by_hip: bool = False) -> list[Gpu]:
    """The runtime stops reading at the first entry that it cannot use. Only HIP reads on past a repeat."""
    if listing is None:
        return list(gpus)
    chosen: list[int] = []
    for word in (part.strip().lower() for part in listing.split(",")):
        by_uuid = [i for i, gpu in enumerate(gpus) if word[4:] and (gpu.uuid or "").lower().startswith(word)]
        index = int(word) if word.isdecimal() else by_uuid[0] if by_uuid else len(gpus)
        if index >= len(gpus) or (index in chosen and not by_hip):
            break
        if index not in chosen:
            chosen.append(index)
    return [gpus[index] for index in chosen]


def hip_variable(env: Mapping[str, str]) -> str | None:
    """The one that HIP heeds. If it is empty, it hides every GPU."""
    return next((name for name in VISIBILITY_VARIABLES[1:] if name in env), None)


def visible(gpus: Sequence[Gpu], env: Mapping[str, str]) -> list[Gpu]:
    """The effective set. HIP's variable, else CUDA's, indexes into what ROCR's left."""
    remaining = selected(gpus, env.get("ROCR_VISIBLE_DEVICES"))
    return selected(remaining, env.get(hip_variable(env) or ""), by_hip=True)


def open_error(device: Path) -> OSError | None:
    try:
        os.close(os.open(device, os.O_RDWR))
    except OSError as error:
        return error
    return None


def openable(gpus: Sequence[Gpu], root: Path = Path("/")) -> list[Gpu]:
    """The runtime numbers only the GPUs whose render node it can open."""
    return [gpu for gpu in gpus if not gpu.render_minor or not open_error(render_node(gpu, root))]


def usable(gpus: Sequence[Gpu], env: Mapping[str, str]) -> tuple[list[Gpu], str | None]:
    """The GPUs that this process could compute on, or none and the reason."""
    if not gpus:
        return [], "this machine has no AMD GPU"
    if error := open_error(Path("/dev/kfd")):
        return [], f"/dev/kfd cannot be opened ({error.strerror})"
    ours = openable(gpus)
    if not ours:
        return [], "no GPU's render node in /dev/dri can be opened"
    chosen = visible(ours, env)
    return chosen, None if chosen else "the visibility variables hide every GPU"


def render_node(gpu: Gpu, root: Path = Path("/")) -> Path:
    return root / f"dev/dri/renderD{gpu.render_minor}"


def release_for(targets: Sequence[str]) -> str | None:
    """Where to send the user of a GPU that the release at hand lacks, if `system` has it."""
    from rocm_jax_install.manifests import loader

    served = [each for each in targets if each in loader.load(loader.SYSTEM_RELEASE).release.host.targets]
    if not served:
        return None
    return f"The release `{loader.SYSTEM_RELEASE}` has {served[0]}: name the site's ROCm with --rocm DIR."


def parse_targets(text: str, supported: Sequence[str], source: str) -> list[str]:
    """Understand `GFX942, gfx950`, `mi300x` and `gfx942:sramecc+:xnack-`. Sorted, without repeats."""
    targets = set()
    for word in re.findall(r"[^\s,;'\"]+", text):
        name = word.partition(":")[0].lower()
        target = next((model.arch for model in gpu_models.MODELS if model.name.lower() == name), name)
        if target not in supported:
            raise BadInput(
                f"{source}: `{word}` is not a target of this release",
                hint=release_for([target])
                or f"Choose from {', '.join(supported)}, or name a model such as mi300x.",
            )
        targets.add(target)
    if not targets:
        raise BadInput(f"{source} names no target", hint=f"Choose from {', '.join(supported)}.")
    return sorted(targets)
