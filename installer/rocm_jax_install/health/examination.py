"""Runs every check, and gathers the facts by which nodes can be compared."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install.base.errors import Failure, UnfitHost
from rocm_jax_install.base.text import format_size
from rocm_jax_install.env.activation import without_activation
from rocm_jax_install.health import devices, foreign, kernel, libraries, network, settings, stack
from rocm_jax_install.health.machine import Machine
from rocm_jax_install.health.subject import Subject
from rocm_jax_install.host import gpus, resources, slingshot, system
from rocm_jax_install.host.preflight import Finding

_SEVERITIES = ("error", "warning", "note")
# The checks whose errors lie in the environment, not in the host.
_STACK_CHECKS = {"environment", "packages", "libraries", "flags"}

Checks = Iterator[tuple[str, Iterator[Finding]]]


@dataclass(frozen=True)
class Examination:
    machine: Machine
    subject: Subject
    host: str
    facts: dict[str, str]
    settings: list[settings.Setting]
    # Each with the name of its check, the gravest first.
    findings: list[tuple[str, Finding]]

    @property
    def exit_code(self) -> int:
        failed = {check for check, finding in self.findings if finding.severity == "error"}
        return UnfitHost.exit_code if failed - _STACK_CHECKS else Failure.exit_code if failed else 0


def examine(root: Path, shell: Mapping[str, str], subject: Subject) -> Examination:
    machine = Machine(root, stack.job_variables(subject.generation, shell) if subject.generation else shell)
    host = os.uname().nodename if machine.is_live else machine.read("proc/sys/kernel/hostname") or str(root)
    defaults = subject.record.activation.defaults if subject.record else subject.release.environment.defaults
    for_gpus = subject.release.platform == "rocm"
    checks = [
        *(_gpu_checks(machine, shell, subject) if for_gpus else ()),
        ("limits", kernel.check_limits(machine, min(len(machine.visible_gpus), len(devices.cards(machine))))),
        ("proxy", network.check_proxy(machine, host)),
        (
            "flags",
            settings.check_settings(machine, defaults, for_gpus=for_gpus, installed=bool(subject.record)),
        ),
        *_stack_checks(machine, subject),
    ]
    findings = [("install", finding) for finding in subject.preflight]
    findings += [(name, finding) for name, check in checks for finding in check]
    findings.sort(key=lambda pair: _SEVERITIES.index(pair[1].severity))
    facts = _facts(machine, subject)
    return Examination(machine, subject, host, facts, settings.effective(defaults, machine.env), findings)


def _gpu_checks(machine: Machine, shell: Mapping[str, str], subject: Subject) -> Checks:
    yield "driver", devices.check_driver(machine, for_other_nodes=subject.for_other_nodes)
    installed = subject.record.arch if subject.record else []
    yield "gpus", devices.check_models(machine, subject.release.host.targets, installed)
    yield "partitions", devices.check_partitions(machine)
    yield "device-access", devices.check_access(machine)
    yield "visibility", devices.check_visibility(machine)
    if machine.gpus:
        yield "kernel", kernel.check_settings(machine)
    has_rdma = bool(network.rdma_ports(machine))
    if machine.gpus or has_rdma:
        yield "memlock", kernel.check_memlock(machine, has_rdma=has_rdma)
    # Another prefix's env.sh is undone by ours, so its ROCm is not in reach.
    own_shell = without_activation(shell)
    has_slingshot = slingshot.is_present(machine.root)
    if has_slingshot:
        generation = subject.generation.path if subject.generation else None
        yield "slingshot", network.check_slingshot(Machine(machine.root, own_shell), generation)
    elif machine.gpus or has_rdma or "NCCL_IB_HCA" in machine.env:
        yield "rdma", network.check_rdma(machine)
    yield "interface", network.check_interface(machine)
    own = [subject.generation.prefix.path.resolve()] if subject.generation else []
    if subject.site_rocm:
        own.append(subject.site_rocm.root)
    yield "other-rocm", foreign.check_other_rocm(Machine(machine.root, own_shell), own)
    # The site's network plugin was built for the site's RCCL.
    if not (subject.site_rocm or has_slingshot):
        yield "net-plugin", foreign.check_net_plugin(machine)


def _stack_checks(machine: Machine, subject: Subject) -> Checks:
    generation, record, env = subject.generation, subject.record, machine.env
    if not (generation and record):
        return
    yield "environment", stack.check_verified(record)
    if misplaced := list(stack.check_place(generation, record)):
        yield "environment", iter(misplaced)
        return
    yield "packages", stack.check_packages(generation, record, env)
    yield "libraries", stack.check_site_rocm(record)
    if rocm := record.activation.fixed.get("ROCM_PATH"):
        python, packages = generation.python, generation.site_packages
        remedy = libraries.ASK_THE_SITE if record.choices.rocm else libraries.REINSTALL
        yield "libraries", libraries.check_libraries(python, packages, Path(rocm), env, remedy)
        yield "libraries", libraries.check_toolchain(Path(rocm), env, remedy)
    if any(package.name == "jaxlib" for package in record.packages):
        yield "flags", settings.check_xla_flags(generation.python, env)


def _facts(machine: Machine, subject: Subject) -> dict[str, str]:
    """Only what should be the same on every node of a job. What is not known is left out."""
    loaded = machine.gpus or (machine.root / "sys/module/amdgpu").exists()
    ports, memory = network.rdma_ports(machine), resources.memory_bytes(machine.root)
    memlock, record, python = kernel.memlock(machine), subject.record, subject.python
    firmware = {
        gpus.read_properties(node / "properties").get("fw_version") for node in gpus.kfd_nodes(machine.root)
    }
    real = [
        name for name in network.interfaces(machine) if not name.startswith(("veth", "cali", "docker", "br-"))
    ]
    described = machine.is_live or (machine.root / "etc/os-release").exists()
    facts = {
        "release": f"{record.release}, generation {record.generation}" if record else subject.release.name,
        "distribution": described
        and system.distribution(None if machine.is_live else str(machine.root)).name,
        "rocm": subject.site_rocm and f"{subject.site_rocm.version} in {subject.site_rocm.root}",
        "kernel": machine.read("proc/sys/kernel/osrelease"),
        "python": python and python.path and python.version,
        "glibc": python and python.glibc,
        "glibcxx": python and python.glibcxx,
        "driver": machine.read("sys/module/amdgpu/version") or ("loaded" if loaded else "not loaded"),
        "gpu_firmware": ", ".join(sorted(str(version) for version in firmware if version)),
        "gpus": devices.summary(machine),
        "visible_gpus": machine.gpus and str(len(machine.visible_gpus)),
        "processors": machine.is_live and str(resources.processors()),
        "memory": memory and (f"{round(memory / 1e9)} GB" if memory > 10e9 else format_size(memory)),
        "numa_balancing": machine.read("proc/sys/kernel/numa_balancing"),
        "iommu": kernel.iommu_mode(machine),
        "memlock": memlock and (format_size(int(memlock[0])) if memlock[0].isdecimal() else memlock[0]),
        "rdma_devices": ", ".join(dict.fromkeys(port.device for port in ports)) or "none",
        "rdma_links": ", ".join(f"{port} {port.rate if port.is_up else port.state}" for port in ports),
        "interfaces": ", ".join(real),
    }
    return {name: value for name, value in facts.items() if value and isinstance(value, str)}
