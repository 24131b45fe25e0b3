"""--node-local: each node runs from a copy of the generation on its own disk."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rocm_jax_install.base import console
from rocm_jax_install.base.text import format_size
from rocm_jax_install.cluster import agent, hosts, image, installer, place_copy
from rocm_jax_install.cluster.image import Image
from rocm_jax_install.cluster.session import Job, Node, Session, grouped
from rocm_jax_install.state.prefix import Generation

_SCRIPT = Path(__file__).with_name("place_copy.py")
_UPLOADED = "image.tar"
_TIMEOUT_SECONDS = 3600
# Files take whole blocks, and the job needs some room too.
_SLACK = 1.15

# What place_copy.py printed, by rank.
Answers = dict[int, dict[str, Any]]


def _ask(session: Session, arguments: Mapping[int, Sequence[str]]) -> Answers:
    nodes, script = {node.rank: node for node in session.nodes}, {_SCRIPT.name: _SCRIPT.read_bytes()}
    jobs = {
        rank: Job(
            [str(nodes[rank].generation.python), "-ISB", str(nodes[rank].scratch / _SCRIPT.name), *words],
            files=script,
        )
        for rank, words in arguments.items()
    }
    replies = installer.ask(session, jobs, _TIMEOUT_SECONDS)
    return {
        rank: {"reason": each.complaint} if each.code else json.loads(each.stdout)
        for rank, each in replies.items()
    }


def _send(session: Session, made: Image, key: str, nodes: Sequence[Node], room: Answers) -> Answers:
    """A node that sees the image reads it there. The others get it over the session."""
    size, answers = made.path.stat().st_size, Answers()
    looks = installer.ask(session, {node.rank: Job(["test", "-r", str(made.path)]) for node in nodes}, 60)
    unseen = {node.rank for node in nodes if node.rank not in looks or looks[node.rank].code}
    for node in nodes:
        needed, there = size * _SLACK, room[node.rank]
        if node.rank in unseen:
            needed += size
        if there["free"] < needed:
            free = f"{there['folder']} has {format_size(there['free'])} free"
            answers[node.rank] = {"reason": f"{free}, and a copy takes {format_size(needed)}"}
    if not (nodes := [node for node in nodes if node.rank not in answers]):
        return answers
    where = hosts.fold(node.name for node in nodes)
    with console.step("node-local", f"copying {format_size(size)} to {where}") as step:
        session.upload(made.path, _UPLOADED, [node for node in nodes if node.rank in unseen], step)
        paths = {node.rank: node.scratch / _UPLOADED if node.rank in unseen else made.path for node in nodes}
        answers |= _ask(session, {rank: [key, str(path), made.sha256] for rank, path in paths.items()})
        installer.ask(session, {rank: Job(["rm", str(paths[rank])]) for rank in unseen & paths.keys()}, 60)
    return answers


def copy_here(generation: Generation) -> Generation | None:
    """This machine's copy, if an earlier job has left one that is up to date."""
    folder = place_copy.folder_under(Path(agent.scratch_parent()))
    if not (folder.exists() and place_copy.is_private(folder)):
        return None
    copy = Generation(Path(folder, image.key_of(generation), *generation.path.parts[-2:]))
    return copy if copy.complete else None


def use_copies(session: Session, generation: Generation, environ: Mapping[str, str]) -> Session:
    """The same session, with each node's generation on its own disk wherever that can be done."""
    if not session.request.node_local:
        return session
    key = image.key_of(generation)
    answers = _ask(session, {node.rank: [key] for node in session.nodes})
    if lacking := [node for node in session.nodes if "free" in answers.get(node.rank, {})]:
        try:
            with image.of(generation, key, environ) as made:
                answers |= _send(session, made, key, lacking, answers)
                if any(answer.get("damaged") for answer in answers.values()):
                    made.path.unlink(missing_ok=True)
        except OSError as error:
            answers |= {
                node.rank: {"reason": f"no image: {error}"}
                for node in lacking
                if "free" in answers[node.rank]
            }
    nodes, reasons = [], {}
    for node in session.nodes:
        answer = answers.get(node.rank, {})
        if "copy" in answer:
            copy = Path(answer["copy"], *generation.path.parts[-2:])
            nodes.append(replace(node, facts=replace(node.facts, generation=str(copy))))
        else:
            nodes.append(node)
            reasons[node.name] = answer.get("reason", "it did not answer")
    for line in grouped(reasons):
        console.warn(f"No node-local copy, so the prefix itself is used, on {line}")
    return replace(session, nodes=nodes)
