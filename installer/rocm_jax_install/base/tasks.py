"""Runs tasks in parallel threads, in the order of their dependencies."""

import graphlib
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from rocm_jax_install.base import process
from rocm_jax_install.base.errors import Cancelled

_T = TypeVar("_T")
_R = TypeVar("_R")


@dataclass(frozen=True)
class Task:
    action: Callable[[], object]
    after: Collection[str] = ()
    # Compiles run one at a time, as each takes the whole machine.
    exclusive: bool = False


def run_all(tasks: Mapping[str, Task], width: int = 64) -> None:
    """The first failure, or a signal, cancels the rest and waits for their processes to end.

    Among tasks that are ready, the mapping's order decides.
    """
    order = graphlib.TopologicalSorter({name: set(task.after) & tasks.keys() for name, task in tasks.items()})
    order.prepare()
    rank = {name: position for position, name in enumerate(tasks)}
    outcomes: queue.SimpleQueue[tuple[str, BaseException | None]] = queue.SimpleQueue()
    running: dict[str, threading.Thread] = {}
    ready: list[str] = []

    def perform(name: str) -> None:
        try:
            tasks[name].action()
        except BaseException as error:
            outcomes.put((name, error))
        else:
            outcomes.put((name, None))

    try:
        while order.is_active():
            ready = sorted([*ready, *order.get_ready()], key=rank.__getitem__)
            for name in list(ready):
                busy = tasks[name].exclusive and any(tasks[other].exclusive for other in running)
                if len(running) < width and not busy:
                    ready.remove(name)
                    running[name] = threading.Thread(target=perform, args=(name,), daemon=True)
                    running[name].start()
            name, error = outcomes.get()
            del running[name]
            # Cancelled is only the echo of another task's failure, which may still be on its way.
            while isinstance(error, Cancelled) and running:
                name, other = outcomes.get()
                del running[name]
                error = other or error
            if error:
                raise error
            order.done(name)
    except BaseException:
        process.cancelled.set()
        # A thread that is stuck in a network call holds nothing that matters, and is left behind.
        deadline = time.monotonic() + process.GRACE_SECONDS + 1
        for thread in running.values():
            if thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))
        raise


def each(action: Callable[[_T], _R], items: Iterable[_T], width: int = 8) -> list[_R]:
    """`map`, in parallel threads."""
    listed, results = list(items), dict[int, _R]()

    def task(position: int) -> Task:
        return Task(lambda: results.__setitem__(position, action(listed[position])))

    run_all({str(position): task(position) for position in range(len(listed))}, width)
    return [results[position] for position in range(len(listed))]
