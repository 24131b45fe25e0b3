"""The GPUs: their driver, their kind, their device files, and which of them a job would see."""

import collections
import errno
import grp
import os
import pwd
import re
import shlex
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from rocm_jax_install.base.text import plural
from rocm_jax_install.health.machine import Machine, listed
from rocm_jax_install.host import gpu_models, gpus
from rocm_jax_install.host.gpus import Gpu
from rocm_jax_install.host.preflight import Finding

_ASK_FOR_GPUS = "Run inside a job that has GPUs (srun --gpus-per-node=8), or give the container the devices."


def cards(machine: Machine) -> list[list[Gpu]]:
    """The devices of each physical GPU: one, or its partitions."""
    by_card: dict[object, list[Gpu]] = {}
    for index, gpu in enumerate(machine.gpus):
        # gfx90a has no partitions, and each of its dies has a PCI address and links of its own.
        # Until ROCm 7.0, partitions shared their id too.
        card = gpu.pci or (gpu.uuid != "GPU-XX" and gpu.uuid)
        by_card.setdefault(card if card and gpu.arch != "gfx90a" else index, []).append(gpu)
    return list(by_card.values())


def _counted(count: int, name: str, arch: str) -> str:
    model = gpu_models.by_name(name)
    if not model or model.devices_per_card == 1:
        return f"{count} × {name} ({arch})"
    return f"{count / model.devices_per_card:g} × {name} ({arch}), as {plural(count, 'device')}"


def summary(machine: Machine) -> str:
    kinds = collections.Counter((card[0].model or "GPU", card[0].arch) for card in cards(machine))
    text = ", ".join(_counted(count, model, arch) for (model, arch), count in kinds.items()) or "none"
    return text + (f", as {len(machine.gpus)} partitions" if len(machine.gpus) > kinds.total() else "")


def _instinct_on_pci(machine: Machine) -> list[Path]:
    def is_instinct(device: Path) -> bool:
        number = machine.read(device / "device") if machine.read(device / "vendor") == gpus.AMD_VENDOR else ""
        return bool(re.fullmatch(r"0x[0-9a-f]+", number) and gpu_models.by_device_id(int(number, 16)))

    return list(filter(is_instinct, machine.glob("sys/bus/pci/devices/*")))


def check_driver(machine: Machine, *, for_other_nodes: bool) -> Iterator[Finding]:
    on_pci = [device.name for device in _instinct_on_pci(machine)]
    evidence: tuple[str, ...] = (f"Instinct GPUs on the PCI bus: {listed(on_pci)}",)
    withheld = [node for node in gpus.kfd_nodes(machine.root) if not machine.read(node / "properties")]
    if machine.gpus:
        if len(on_pci) > len(cards(machine)) and not withheld:
            yield Finding(
                "warning",
                f"The driver shows {len(cards(machine))} of the {len(on_pci)} GPUs",
                "The others failed to start, or are bound to another driver.",
                evidence=evidence,
                as_root=("sudo dmesg | grep -i amdgpu",),
            )
    elif withheld:
        message = f"The driver has {len(withheld)} GPUs, but this process may not see them"
        yield Finding("error", message, _ASK_FOR_GPUS, evidence=(f"{withheld[0]}/properties is unreadable",))
    elif on_pci and (machine.root / "sys/module/amdgpu").exists():
        fix = "The kernel's log says why; a driver that is older than the GPU does this."
        as_root = ("sudo dmesg | grep -i amdgpu",)
        yield Finding("error", "amdgpu is loaded, but started no GPU", fix, None, evidence, as_root)
    elif on_pci:
        evidence += tuple(re.findall(r"\S*blacklist=\S*amdgpu\S*", machine.read("proc/cmdline")))
        fix = "Have it loaded, after installing AMD's amdgpu-dkms if the module is absent."
        as_root = ("sudo modprobe amdgpu",)
        yield Finding("error", "The amdgpu driver is not loaded", fix, None, evidence, as_root)
    else:
        yield Finding(
            "note" if for_other_nodes else "error",
            "This machine has no AMD GPU",
            "Run doctor on a GPU node. To install from here for such nodes, add --arch; for this one, --cpu.",
            evidence=(f"/{gpus.TOPOLOGY} lists none", *evidence),
        )


def check_models(machine: Machine, supported: Sequence[str], installed: Sequence[str]) -> Iterator[Finding]:
    evidence = (summary(machine),)
    arches = sorted({gpu.arch for gpu in machine.visible_gpus or machine.gpus})
    for arch in arches:
        if arch not in supported:
            fix = gpus.release_for([arch]) or f"Use a node with {' or '.join(supported)}."
            if set(arches) & set(supported):
                fix = "Leave it out with ROCR_VISIBLE_DEVICES."
            yield Finding("error", f"This release has no kernels for {arch}", fix, evidence=evidence)
        elif installed and arch not in installed:
            yield Finding(
                "error",
                f"The environment was installed for {', '.join(installed)}, and this node has {arch}",
                f"Run `rocm-jax-install all --arch {','.join(sorted({*installed, arch}))}`.",
                evidence=evidence,
            )
    if len({gpu.model for gpu in machine.visible_gpus}) > 1:
        fix = "Choose one kind with ROCR_VISIBLE_DEVICES."
        yield Finding("warning", "The GPUs are of different models", fix, evidence=evidence)
    if override := machine.settings("HSA_OVERRIDE_GFX_VERSION"):
        fix = "unset HSA_OVERRIDE_GFX_VERSION"
        yield Finding("warning", "The GPUs are made to pass for another kind", fix, evidence=override)


def check_partitions(machine: Machine) -> Iterator[Finding]:
    sizes = [len(card) for card in cards(machine)]
    if max(sizes, default=1) > 1:
        modes = {machine.read(path) for path in machine.glob("sys/bus/pci/devices/*/current_*_partition")}
        commands = ["sudo amd-smi set --gpu all --compute-partition SPX"]
        if modes & {"NPS2", "NPS4", "NPS8"}:
            commands[:0] = [
                "# SPX needs the memory in one piece, and that takes a reload of the driver.",
                "sudo amd-smi set --gpu all --memory-partition NPS1",
                "sudo amd-smi reset -r",
            ]
        yield Finding(
            "warning",
            "The GPUs are partitioned, so JAX sees many small devices",
            "AMD's model configs assume whole GPUs (SPX mode).",
            evidence=(summary(machine), *([f"modes: {listed(sorted(modes))}"] if modes else [])),
            as_root=tuple(commands),
        )
    if len(set(sizes)) > 1:
        yield Finding(
            "warning",
            "The GPUs do not all have the same number of partitions",
            "JAX's mesh needs equal devices: choose some with ROCR_VISIBLE_DEVICES.",
            evidence=(f"partitions of each GPU: {', '.join(map(str, sizes))}",),
        )


def check_access(machine: Machine) -> Iterator[Finding]:
    if not machine.gpus:
        return
    if not machine.has_devices:
        yield Finding(
            "note",
            "Access to the GPUs was not checked",
            "Run doctor on the host itself.",
            evidence=("the capture has no dev folder",),
        )
        return
    if error := gpus.open_error(machine.root / "dev/kfd"):
        yield _refusal(machine, [machine.root / "dev/kfd"], error, blocks_all=True)
    refused: dict[int | None, tuple[OSError, list[Path]]] = {}
    for node in (gpus.render_node(gpu, machine.root) for gpu in machine.gpus if gpu.render_minor):
        if error := gpus.open_error(node):
            refused.setdefault(error.errno, (error, []))[1].append(node)
    for error, nodes in refused.values():
        yield _refusal(machine, nodes, error, blocks_all=not machine.open_gpus)


def _refusal(machine: Machine, devices: list[Path], error: OSError, *, blocks_all: bool) -> Finding:
    names = listed([f"/{device.relative_to(machine.root)}" for device in devices], most=3)
    evidence = [f"open: {error.strerror} ({errno.errorcode.get(error.errno or 0)})"]
    # A job or a container that was given some of the GPUs is refused the others, as it should be.
    allotted = error.errno in (errno.EPERM, errno.ENOENT) and not blocks_all
    as_root: tuple[str, ...] = ()
    if allotted:
        fix = "This is normal in a job or a container that was given only some of the GPUs."
    elif error.errno == errno.EPERM:
        fix = f"A cgroup forbids it. {_ASK_FOR_GPUS}"
    elif error.errno == errno.ENOENT:
        fix = "In a container, pass --device=/dev/kfd --device=/dev/dri. On a host, udev has not made it."
        as_root = ("sudo udevadm trigger",)
    elif error.errno == errno.EACCES and os.path.exists(devices[0]):
        fix, as_root = _way_in(devices[0], evidence)
    else:
        fix = "The driver is in a bad state, and the kernel's log says why."
        as_root = ("sudo dmesg | grep -i -e amdgpu -e kfd",)
    return Finding(
        "error" if blocks_all else "note" if allotted else "warning",
        f"{names} cannot be opened",
        fix,
        evidence=tuple(evidence),
        as_root=as_root,
    )


def _way_in(device: Path, evidence: list[str]) -> tuple[str, tuple[str, ...]]:
    """The owning group is `render` on some hosts, `video` on others, and a bare number in containers."""
    status = device.stat()
    try:
        user = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        user = str(os.getuid())
    try:
        group, _, _, members = grp.getgrgid(status.st_gid)
    except KeyError:
        evidence.append(f"{stat.filemode(status.st_mode)}, group {status.st_gid}, which has no name here")
        fix = f"In a container, pass --group-add {status.st_gid}. On a host, the group must be made."
        return fix, (f"sudo groupadd -g {status.st_gid} gpu && sudo usermod -aG gpu {shlex.quote(user)}",)
    evidence.append(f"{stat.filemode(status.st_mode)}, group {group}")
    if status.st_gid == 0 or status.st_mode & 0o060 != 0o060:
        rule = 'SUBSYSTEM=="kfd|drm", KERNEL=="kfd|renderD*", GROUP="render", MODE="0660"'
        return "No ordinary group may open it, so it needs a udev rule.", (
            f"echo '{rule}' | sudo tee /etc/udev/rules.d/70-amdgpu.rules",
            "sudo udevadm control --reload-rules && sudo udevadm trigger",
            f"sudo usermod -aG render {shlex.quote(user)}",
        )
    if user in members:
        return f"You joined `{group}` after this login began: log in again, or run `newgrp {group}`.", ()
    join = f"sudo usermod -aG {shlex.quote(group)} {shlex.quote(user)}"
    return f"Join the group `{group}`, then log in again.", (join,)


def check_visibility(machine: Machine) -> Iterator[Finding]:
    env, ours, visible = machine.env, machine.open_gpus, machine.visible_gpus
    if not ours:
        return
    rocr, hip, cuda = gpus.VISIBILITY_VARIABLES
    left = gpus.selected(ours, env.get(rocr))
    second = gpus.hip_variable(env) or cuda
    evidence = (*machine.settings(rocr, hip, cuda), f"{len(visible)} of {len(ours)} devices remain")
    cut_short = [
        (name, len(pool))
        for name, pool in ((rocr, ours), (second, left))
        if name in env
        and len(gpus.selected(pool, env[name], by_hip=name != rocr))
        < len(set(env[name].rstrip(",").split(",")))
    ]
    if cut_short:
        name, count = cut_short[0]
        among = f"the {count} that {rocr} leaves" if name != rocr and rocr in env else f"{count} devices"
        yield Finding(
            "warning" if visible else "error",
            f"{name} names a GPU that does not exist, or one twice" if visible else f"{name} hides every GPU",
            f"It counts from 0 among {among}: export {name}={_indexes(count)}",
            evidence=evidence,
        )
    elif env.get(hip) and cuda in env and gpus.selected(left, env[cuda], by_hip=True) != visible:
        yield Finding("warning", f"{hip} and {cuda} disagree", "Give both the same value.", evidence=evidence)
    elif len(visible) < len(ours):
        yield Finding(
            "note",
            "The visibility variables leave out some GPUs",
            "Unset them to use all.",
            evidence=evidence,
        )
    nodes = env.get("SLURM_JOB_NUM_NODES", "1")
    one_task_per_node = "SLURM_JOB_ID" in env and env.get("SLURM_NTASKS", nodes) == nodes
    if one_task_per_node and len(visible) > 1 and cuda not in env:
        yield Finding(
            "warning",
            f"Under Slurm, JAX would use one of these {len(visible)} GPUs: it expects a process for each",
            f"Start jobs with `rocm-jax-install run` or `train`, or export {cuda}={_indexes(len(visible))}",
            evidence=(*machine.settings("SLURM_JOB_NUM_NODES", "SLURM_NTASKS"), f"{cuda} is not set"),
        )


def _indexes(count: int) -> str:
    return ",".join(map(str, range(count)))
