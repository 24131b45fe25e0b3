"""Puts a job of several nodes on their fast network, and stops one that would fall back to sockets."""

import re
from collections.abc import Mapping

from rocm_jax_install.base.errors import UnfitHost
from rocm_jax_install.cluster.session import Node
from rocm_jax_install.health.network import DeviceChoice
from rocm_jax_install.host import slingshot

# From ccl_env.sh of HewlettPackard/shs-ccl-docs. With NCCL_NET, RCCL fails rather than use sockets.
_SLINGSHOT = {
    "NCCL_NET": "AWS Libfabric",
    "NCCL_CROSS_NIC": "1",
    "NCCL_NET_GDR_LEVEL": "PHB",
    "HSA_FORCE_FINE_GRAIN_PCIE": "1",
    "FI_MR_CACHE_MONITOR": "userfaultfd",
    "FI_CXI_DISABLE_HOST_REGISTER": "1",
    "FI_CXI_DEFAULT_CQ_SIZE": "131072",
    "FI_CXI_DEFAULT_TX_SIZE": "2048",
    "FI_CXI_RX_MATCH_MODE": "hybrid",
}
# These work only in a job that has Slurm's --network=disable_rdzv_get.
_RENDEZVOUS = {
    "FI_CXI_RDZV_PROTO": "alt_read",
    "FI_CXI_RDZV_EAGER_SIZE": "0",
    "FI_CXI_RDZV_THRESHOLD": "0",
    "FI_CXI_RDZV_GET_MIN": "0",
}
# Slower RDMA ports serve management or storage.
_FAST_GBPS = 100
_ON_SOCKETS = re.compile(r"NCCL INFO Using network Socket\b")
SOCKETS_HINT = "To use TCP all the same, add --env NCCL_NET=Socket."


def _fast_ports(node: Node) -> list[str]:
    return [port for port, speed in node.facts.rdma.items() if speed >= _FAST_GBPS]


def is_expected(node: Node, given: Mapping[str, str]) -> bool:
    """Whether the node has a fast network, and the user has not asked for sockets."""
    if given.get("NCCL_NET", "").lower() == "socket":
        return False
    return node.facts.slingshot is not None or (
        bool(_fast_ports(node)) and given.get("NCCL_IB_DISABLE") != "1"
    )


def fell_back(node: Node, given: Mapping[str, str], line: str) -> bool:
    """RCCL says so only under NCCL_DEBUG=INFO."""
    return bool(_ON_SOCKETS.search(line)) and is_expected(node, given)


def _refusal(node: Node, network: str, causes: list[str], fix: str) -> UnfitHost:
    summary = f"Nothing was started: {node} has {network}, and the job would use TCP"
    return UnfitHost(summary, details=causes, hint=f"{fix}\n{SOCKETS_HINT}")


def _plugin(node: Node, given: Mapping[str, str]) -> str:
    if given.get("NCCL_NET_PLUGIN") == "none":
        cause = "NCCL_NET_PLUGIN=none keeps out the libfabric plugin, which RCCL needs here."
        raise _refusal(node, "Slingshot", [cause], "Unset it.")
    found = node.facts.net_plugins
    if chosen := slingshot.chosen(found, given):
        return chosen
    causes = [f"{path} {misfit}." for path, misfit in found.items()]
    cause = "RCCL needs the libfabric plugin, librccl-net.so, and none that fits is on LD_LIBRARY_PATH."
    raise _refusal(node, "Slingshot", [cause, *causes], slingshot.BUILD_IT)


def _require_rdma(node: Node, given: Mapping[str, str]) -> None:
    ports, choice = _fast_ports(node), DeviceChoice.parse(given.get("NCCL_IB_HCA", ""))
    if not any(choice.takes(*port.split(":")) for port, speed in node.facts.rdma.items() if speed):
        cause = f"NCCL_IB_HCA={given['NCCL_IB_HCA']} chooses none of its live ports: {', '.join(ports)}."
        raise _refusal(node, "RDMA", [cause], "Unset it.")
    if not node.facts.has_verbs:
        cause = "Its RDMA devices have no device files, /dev/infiniband/uverbs*."
        raise _refusal(node, "RDMA", [cause], "Have ib_uverbs loaded there.")


def defaults(node: Node, given: Mapping[str, str]) -> dict[str, str]:
    """What RCCL needs on this node beside the user's variables. Raises if sockets would be all it has."""
    if not is_expected(node, given):
        return {}
    if node.facts.slingshot is None:
        _require_rdma(node, given)
        return {}
    needed = {"NCCL_NET_PLUGIN": _plugin(node, given), **_SLINGSHOT}
    if node.facts.slingshot:
        needed["NCCL_SOCKET_IFNAME"] = ",".join(node.facts.slingshot)
    if "disable_rdzv_get" in node.facts.environment.get("SLURM_NETWORK", ""):
        needed |= _RENDEZVOUS
    return needed
