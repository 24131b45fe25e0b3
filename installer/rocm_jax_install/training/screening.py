"""What the screen of the nodes means for an attempt: it starts, starts with a warning, or ends here."""

from collections.abc import Mapping

from rocm_jax_install.base import console
from rocm_jax_install.cluster import fabric, variables
from rocm_jax_install.cluster.launchers.base import Launcher
from rocm_jax_install.cluster.screen import Screening, screen
from rocm_jax_install.cluster.session import Node, Session
from rocm_jax_install.training.endings import End
from rocm_jax_install.training.preparation import Preparation

_MOST_NAMED = 4


def _unfit(session: Session, reasons: Mapping[int, str]) -> End:
    """The restarts replace such a node as they do a lost one."""
    named = [
        f"Rank {rank} ({session.nodes[rank].name}) failed the screen: {text}"
        for rank, text in sorted(reasons.items())
    ]
    more = [f"{len(named) - _MOST_NAMED} more failed it"] if len(named) > _MOST_NAMED else []
    return End("node-lost", ". ".join(named[:_MOST_NAMED] + more), min(reasons))


def _network_fault(run: Preparation, session: Session, found: Screening) -> End | None:
    """Primus sets more of the network's variables as it starts, so there the screen may know too little."""
    is_primus = run.recipe.route == "primus"
    given = variables.values(run.settings[0])
    has_hooks = is_primus and any(name.startswith("USING_") and given[name] == "1" for name in given)
    if found.on_sockets is not None and not has_hooks:
        node = session.nodes[found.on_sockets]
        reason = f"RCCL chose TCP on {node}, which has a fast network. `doctor` there says why"
        return End("failed", f"{reason}. {fabric.SOCKETS_HINT.rstrip('.')}", node.rank)
    if found.broken_all_reduce:
        rank, how = found.broken_all_reduce
        reason = f"The screen's all-reduce failed, first on {session.nodes[rank]}: {how}"
        if not is_primus or "wrong" in how:
            return End("failed", reason, rank)
        console.warn(f"{reason}. The training starts all the same, as Primus sets up the network itself.")
    return None


def obstacle(run: Preparation, session: Session, launcher: Launcher, restart: int) -> End | None:
    """The logs get the screen's output only if it ends the attempt."""
    if len(session.nodes) == 1 or not run.training.screens:
        return None
    output: dict[int, list[str]] = {node.rank: [] for node in session.nodes}

    def log(node: Node, line: str) -> None:
        output[node.rank].append(line + "\n")

    with console.step("screen", f"checking {len(session.nodes)} nodes"):
        found = screen(session, run.generation.record(), run.settings, log)
    unfit = dict(found.faulty)
    for rank, text in found.slow.items():
        if restart < run.training.restarts and launcher.has_spare_for(session.nodes[rank].name):
            unfit[rank] = text
        else:
            console.warn(f"Every step will wait for {session.nodes[rank]}: {text}")
    end = _unfit(session, unfit) if unfit else _network_fault(run, session, found)
    if end:
        for rank, lines in output.items():
            run.folder.log(rank).write_text("".join(lines), encoding="utf-8")
    return end
