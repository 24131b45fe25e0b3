"""What a node says about itself. This runs there, with the standard library alone."""

import contextlib
import fcntl
import json
import os
import re
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rocm_jax_install.base import files
from rocm_jax_install.host import gpus, resources, slingshot
from rocm_jax_install.host.gpus import Gpu

_SIOCGIFADDR = 0x8915


@dataclass(frozen=True)
class Facts:
    hostname: str
    environment: dict[str, str]
    scratch: str
    free_port: str
    # IPv4 addresses and their interfaces, with the default route's first and loopback last.
    addresses: dict[str, str]
    # Its address as the launcher, or a cluster file, knows it.
    address: str | None = None
    # Equal on nodes that share a loopback interface.
    network: str = ""
    # Each RDMA port's speed in Gb/s, or 0 if it is down.
    rdma: dict[str, float] = field(default_factory=dict)
    has_verbs: bool = False
    # Its Slingshot interfaces, if it has that network, and the plugins for it, each with why it does not fit.
    slingshot: list[str] | None = None
    net_plugins: dict[str, str | None] = field(default_factory=dict)
    # The GPUs that it may open, before the visibility variables apply. None in a dry run.
    gpus: list[Gpu] | None = None
    gpu_obstacle: str | None = None
    scratch_file_system: str | None = None
    # Its own path to the wanted generation, or what it has instead.
    generation: str | None = None
    instead: str | None = None


def fingerprint(generation: Path) -> str | None:
    """Equal for generations with the same contents, wherever they were installed."""
    try:
        record = json.loads((generation / "installed.json").read_bytes())
        packages = sorted((each["name"], each["version"]) for each in record["packages"])
        commits = {name: each["commit"] for name, each in record["components"].items() if each.get("commit")}
        return f"{record['release']} {files.key_of([record['arch'], packages, commits])[:8]}"
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _find_generation(path: Path, wanted: str | None) -> tuple[str | None, str | None]:
    """A node with a prefix of its own may hold the same contents under another number."""
    for candidate in (path, *sorted(path.parent.glob("[0-9]*"))):
        if fingerprint(candidate) == wanted:
            return str(candidate), None
    return None, fingerprint(path.parent.parent / "current")


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _addresses() -> dict[str, str]:
    default = re.findall(r"^(\S+)\t00000000\t", _read(Path("/proc/net/route")), re.M)
    names = [name for _, name in socket.if_nameindex()]
    names.sort(key=lambda name: (name not in default, name == "lo", name.startswith(("docker", "virbr"))))
    addresses = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for name in names:
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, os.fsencode(name).ljust(40, b"\0"))
                addresses[socket.inet_ntoa(reply[20:24])] = name
    return addresses


def _towards(peer: str) -> str:
    """Our address on the route to a peer. Connecting a datagram socket sends nothing."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))
        return str(probe.getsockname()[0])


# How a node learns the address that it was reached by. Under any other launcher, its default route's serves.
_REACHED_BY: dict[str, Callable[[Mapping[str, str]], str]] = {
    "ssh": lambda env: env["SSH_CONNECTION"].split()[2],
    "slurm": lambda env: _towards(env["SLURM_LAUNCH_NODE_IPADDR"]),
}


def _own_address(env: Mapping[str, str], named: str | None, engine: str) -> str | None:
    with contextlib.suppress(OSError, KeyError, IndexError):
        return socket.gethostbyname(named) if named else _REACHED_BY[engine](env)
    return named


def rdma_speeds(root: Path = Path("/")) -> dict[str, float]:
    speeds = {}
    for port in sorted(root.glob("sys/class/infiniband/*/ports/*")):
        rate = re.match(r"\d+(\.\d+)?", _read(port / "rate"))
        active = _read(port / "state").endswith("ACTIVE")
        speeds[f"{port.parent.parent.name}:{port.name}"] = (float(rate[0]) if rate else 1) if active else 0
    return speeds


def _free_port() -> str:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return str(probe.getsockname()[1])


def gather(
    env: Mapping[str, str],
    scratch: str,
    *,
    engine: str = "local",
    generation: str | None = None,
    wanted: str | None = None,
    address: str | None = None,
) -> Facts:
    usable, obstacle = gpus.usable(gpus.detect(env), {})
    found, instead = (
        _find_generation(Path(generation), wanted) if generation and wanted else (generation, None)
    )
    has_slingshot = slingshot.is_present()
    return Facts(
        hostname=env.get("SLURMD_NODENAME") or os.uname().nodename,
        environment=dict(env),
        scratch=scratch,
        free_port=_free_port(),
        addresses=_addresses(),
        address=_own_address(env, address, engine),
        network=_read(Path("/proc/sys/kernel/random/boot_id")) + os.path.realpath("/proc/self/ns/net")[-12:],
        rdma=rdma_speeds(),
        has_verbs=any(Path("/dev/infiniband").glob("uverbs*")),
        slingshot=slingshot.interfaces() if has_slingshot else None,
        net_plugins=slingshot.plugins(env, Path(found) if found else None) if has_slingshot else {},
        gpus=usable,
        gpu_obstacle=obstacle,
        scratch_file_system=resources.file_system_type(Path(scratch).resolve()),
        generation=found,
        instead=instead,
    )
