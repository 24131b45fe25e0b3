"""Has each node run from a copy of the generation on its own disk, if the prefix is on a network."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from rocm_jax_install.base import console
from rocm_jax_install.base.text import format_size
from rocm_jax_install.cluster import agent, hosts, image, installer, place_copy
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.image import Image, Look
from rocm_jax_install.cluster.session import Job, Node, Session, grouped
from rocm_jax_install.host import resources
from rocm_jax_install.state.prefix import Generation

_SCRIPT = Path(__file__).with_name("place_copy.py")
_UPLOADED = "image.tar"
_TIMEOUT_SECONDS = 3600
# Files take whole blocks, and the job needs some room too.
_SLACK = 1.15
# A job that starts later than this after a look, as from a queue or at a restart, gets another.
_LOOK_HOLDS_SECONDS = 60
# A copy in memory would take it from the job. Only --node-local puts one there.
_NO_DISKS = ("tmpfs", "ramfs", "rootfs", *resources.NETWORK_FILE_SYSTEMS)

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


def _no_room(there: Mapping[str, Any], needed: float) -> dict[str, Any]:
    free = f"{there['folder']} has {format_size(there['free'])} free"
    return {"reason": f"{free}, and a copy takes {format_size(needed)} or more"}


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
            answers[node.rank] = _no_room(there, needed)
    if not (nodes := [node for node in nodes if node.rank not in answers]):
        return answers
    where = hosts.fold(node.name for node in nodes)
    with console.step("node-local", f"copying {format_size(size)} to {where}") as step:
        session.upload(made.path, _UPLOADED, [node for node in nodes if node.rank in unseen], step)
        paths = {node.rank: node.scratch / _UPLOADED if node.rank in unseen else made.path for node in nodes}
        answers |= _ask(session, {rank: [key, str(path), made.sha256] for rank, path in paths.items()})
        installer.ask(session, {rank: Job(["rm", str(paths[rank])]) for rank in unseen & paths.keys()}, 60)
    return answers


def _place(
    session: Session, nodes: Sequence[Node], generation: Generation, look: Look, environ: Mapping[str, str]
) -> Answers:
    answers = _ask(session, {node.rank: [look.key] for node in nodes})
    for rank, there in answers.items():
        # So that nothing is packed in vain.
        if there.get("free", look.size) < look.size:
            answers[rank] = _no_room(there, look.size)
    if not (lacking := [node for node in nodes if "free" in answers.get(node.rank, {})]):
        return answers
    try:
        with image.of(generation, look.key, environ) as made:
            answers |= _send(session, made, look.key, lacking, answers)
            if any(answer.get("damaged") for answer in answers.values()):
                made.path.unlink(missing_ok=True)
    except OSError as error:
        answers |= {
            node.rank: {"reason": f"no image: {error}"} for node in lacking if "free" in answers[node.rank]
        }
    return answers


def _is_wanted(request: Nodes, generation: Generation) -> bool:
    if request.node_local is None:
        return resources.file_system_type(generation.path.resolve()) in resources.NETWORK_FILE_SYSTEMS
    return request.node_local


class Copies:
    """A generation's copies, for one command. The look at its files is slow, so it starts early."""

    def __init__(self, request: Nodes, generation: Generation) -> None:
        self._generation, self._is_wanted = generation, _is_wanted(request, generation)
        self._look: Future[Look] | None = None
        self._look_expires = math.inf

    def _take_look(self) -> Look:
        look = image.look_at(self._generation)
        self._look_expires = time.monotonic() + _LOOK_HOLDS_SECONDS
        return look

    def _start_look(self) -> Future[Look]:
        if not self._look or time.monotonic() > self._look_expires:
            self._look_expires = math.inf
            self._look = ThreadPoolExecutor(1).submit(self._take_look)
        return self._look

    def here(self, *, may_be_outdated: bool = False) -> Generation:
        """This machine's copy, if an earlier job has left one, else the generation itself."""
        folder, generation = place_copy.folder_under(Path(agent.scratch_parent())), self._generation
        if not (self._is_wanted and folder.exists() and place_copy.is_private(folder)):
            return generation
        look = self._start_look()
        key = "[!.]*" if may_be_outdated and not look.done() else look.result().key
        for tree in sorted(folder.glob(key), key=lambda each: -each.stat().st_mtime):
            copy = Generation(Path(tree, *generation.path.parts[-2:]))
            if copy.complete and json.loads((tree / "image.json").read_bytes())["prefix"] == str(
                generation.prefix.path
            ):
                return copy
        return generation

    def use(self, session: Session, environ: Mapping[str, str]) -> Session:
        """The same session, with each node's generation on its own disk wherever that can be done."""
        generation = self._generation
        if not self._is_wanted:
            return session
        answers = Answers()
        for node in session.nodes:
            if not session.request.node_local and (kind := node.facts.scratch_file_system) in _NO_DISKS:
                answers[node.rank] = {
                    "reason": f"{node.scratch.parent} is {kind}. SRC_DIR names a local disk"
                }
        if with_disks := [node for node in session.nodes if node.rank not in answers]:
            answers |= _place(session, with_disks, generation, self._start_look().result(), environ)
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
