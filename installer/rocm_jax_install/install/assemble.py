"""Carries out a plan: resolves, fetches and builds what is missing, and writes one candidate generation."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from rocm_jax_install.base import console, files, tasks
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.base.process import CommandFailed
from rocm_jax_install.base.tasks import Task
from rocm_jax_install.building.build_context import BuildContext
from rocm_jax_install.building.stage import Stage
from rocm_jax_install.fetching import archive
from rocm_jax_install.install.plan import Action, Plan
from rocm_jax_install.install.recording import describe_generation
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.manifests.stage_names import built_in_stages
from rocm_jax_install.python import bytecode, linking, lock
from rocm_jax_install.python.carry_over import carry_over
from rocm_jax_install.python.lock import Lock
from rocm_jax_install.python.requirements import Wanted
from rocm_jax_install.python.resolve import ask
from rocm_jax_install.python.wheels import Wheel
from rocm_jax_install.state.store import Facts

# The name under which the work of all stages on Python packages is shown and logged.
PACKAGES = "packages"


class Assembler:
    def __init__(self, plan: Plan, work: BuildContext) -> None:
        self._actions, self._work, self._tools, self._target = plan.actions, work, work.tools, plan.target
        self._generation = work.generation
        self._stages = [action.stage for action in plan.actions]
        self._entries = work.entries
        self._entries |= {each.stage.name: each.entry for each in plan.actions}
        self._excluded: list[str] = []
        self._forced = any(action.forced for action in plan.actions)

    def assemble(self, previous: Lock | None, *, parent: int | None, afresh: bool) -> Installed:
        """Returns the candidate's record, unverified and not yet written."""
        self._generation.create([stage.folder for stage in self._stages if stage.folder])
        if self._forced and self._tools.uv.cache.exists():
            # A file that was edited in a venv was edited in this cache too, through their hard link.
            files.discard(self._tools.uv.cache)
        wanted = Wanted()
        for more in tasks.each(self._prepare, self._stages):
            wanted.add(more or Wanted())
        resolved = self._resolve(wanted, previous, afresh)
        tasks.run_all(self._tasks(resolved, wanted))
        if wheels := self._work.built_wheels(self._entries):
            with self._tools.step(PACKAGES, "installing the built wheels") as step:
                self._install(wheels, step)
        provided = {
            stage.name: stage.provide(self._work, self._entries[stage.name]) for stage in self._stages
        }
        return describe_generation(self._work, self._stages, provided, parent, self._excluded)

    def _prepare(self, stage: Stage[Any]) -> Wanted | None:
        if checkout := stage.description.checkout:
            files.link_relative(self._generation.path / checkout.name, self._work.check_out(checkout))
        return stage.requirements(self._work)

    def _resolve(self, wanted: Wanted, previous: Lock | None, afresh: bool) -> Lock:
        pins = {name: pin for stage in self._stages for name, pin in stage.pins().items()}
        question = ask(self._target.manifest, pins, wanted, self._target.python)
        self._excluded = question.excludes
        with self._tools.step(PACKAGES, "resolving") as step:
            self._work.lock = self._work.resolver.resolve(question, step, previous=previous, afresh=afresh)
        return self._work.lock

    def _tasks(self, resolved: Lock, wanted: Wanted) -> dict[str, Task]:
        graph = {PACKAGES: Task(lambda: self._install_locked(resolved, wanted))}
        # Whatever can be missing from a server has been fetched, or seen, before the first long build.
        fetches = [PACKAGES, *(f"fetch {action.stage.name}" for action in self._actions)]
        for action in self._actions:
            name, compiles = action.stage.name, action.stage.compiles
            names = (each.name for each in action.stage.needed_stages())
            needs = [f"place {need}" for need in names]
            if action.verb == "build":
                graph[f"fetch {name}"] = Task(functools.partial(self._fetch, action))
                after = [*fetches, *needs] if compiles else [f"fetch {name}"]
                graph[f"make {name}"] = Task(
                    functools.partial(self._build_once, action), after, exclusive=compiles
                )
            elif action.verb == "restore":
                graph[f"make {name}"] = Task(functools.partial(self._restore, action))
            graph[f"place {name}"] = Task(functools.partial(self._place, action), [PACKAGES, f"make {name}"])
        return graph

    def _install(self, wheels: list[Wheel], step: Step, *, linked: bool = False) -> None:
        wheelhouse = self._work.wheelhouse
        if linked and (folder := linking.shared_folder(self._tools.cache, self._target.prefix.path)):
            wheelhouse.link(wheels, self._generation, folder, step)
        else:
            wheelhouse.install(wheels, self._generation.venv, step)
        self._work.packages |= {wheel.package.name: wheel.package for wheel in wheels}

    def _install_locked(self, resolved: Lock, wanted: Wanted) -> None:
        assert self._target.python.path is not None
        archives = {name: url for name, url in wanted.archives.items() if name not in resolved.versions()}
        with self._tools.step(
            PACKAGES, f"downloading and installing {len(resolved.packages) + len(archives)}"
        ) as step:
            self._tools.uv.make_venv(self._generation.venv, self._target.python.path, step)
            wheels = self._work.wheelhouse.gather(resolved.packages, archives, step)
            self._install(wheels, step, linked=self._target.choices.link_packages and not self._forced)
            known = [
                replace(each, sha256=self._work.packages[each.name].sha256) for each in resolved.packages
            ]
            self._work.resolver.keep(Lock(resolved.key, known))
            self._generation.lock_path.write_text(Lock(resolved.key, known).as_toml())

    def _fetch(self, action: Action) -> None:
        with self._tools.step(action.stage.name, "fetching") as step:
            if action.stage.compiles:
                self._work.open_folder(action.stage, step, afresh=action.forced)
            action.stage.fetch(self._work, step)

    def _build_once(self, action: Action) -> None:
        """Of the installs that share a cache, one compiles. The others wait, and take its build."""
        stage, cache, inputs = action.stage, self._tools.cache, action.stage.inputs()
        if action.forced or not (stage.compiles and cache.shares):
            self._build(action)
            return
        notice = f"{stage.name}: waiting for another install to build it; `{stage.name} --force` does not."
        with cache.building(stage.name, inputs, lambda: console.say(notice)):
            if cache.find(stage.name, inputs):
                self._restore(replace(action, cached=inputs))
                files.discard(self._work.folder(stage))
            else:
                self._build(action)
                self._share(action)

    def _build(self, action: Action) -> None:
        stage, work = action.stage, self._work
        inputs = stage.inputs()
        assert inputs is not None
        doing = f"{stage.activity} with {work.jobs} jobs" if stage.compiles else stage.activity
        with self._tools.step(stage.name, doing) as step:
            try:
                entry = self._tools.store.create(
                    stage.name, inputs, lambda out: stage.build(work, step, out) or {}
                )
            except CommandFailed as failure:
                if stage.is_sites and not failure.hint:
                    failure.hint = (
                        f"If it lacks something of another stage, add that to `needs` under [{stage.table}]."
                    )
                raise
            self._entries[stage.name] = entry
            files.discard(work.folder(stage))

    def _restore(self, action: Action) -> None:
        name, inputs = action.stage.name, action.cached
        assert inputs is not None
        with self._tools.step(name, "taking the build from the cache"):
            found = self._tools.cache.find(name, inputs)
            if found is None:
                raise Failure("the build has just been deleted from the cache")

            def fill(out: Path) -> Facts:
                archive.unpack(
                    files.read_blocks(found[0]), out, str(found[0]), nested_links_may_lead_out=True
                )
                return found[1]

            self._entries[name] = self._tools.store.create(name, inputs, fill)

    def _place(self, action: Action) -> None:
        stage, entry = action.stage, self._entries[action.stage.name]
        if entry and stage.installs_tree:
            # A real folder in the generation, so that $ORIGIN reaches its neighbours.
            files.link_tree(entry.tree, self._generation.path / stage.name)
        stage.place(self._work, entry)
        self._share(action)

    def _share(self, action: Action) -> None:
        stage, entry, cache = action.stage, self._entries[action.stage.name], self._tools.cache
        if (
            entry
            and stage.compiles
            and cache.shares
            and (action.forced or not cache.shared_has(stage.name, entry.inputs))
        ):
            with self._tools.step(stage.name, "sharing the build"):
                self._work.publish(stage, entry)


def previous_lock(work: BuildContext, record: Installed | None) -> Lock | None:
    """The active generation's versions are kept while the release stays the same."""
    if record is None or record.release != work.target.release.name:
        return None
    path = work.target.prefix.generation(record.generation).lock_path
    return lock.read(path) if path.exists() else None


def inherit(work: BuildContext, record: Installed, made: Installed, *, packages: bool) -> bool:
    """Bring over the user's packages and the bytecode. Returns whether that bytecode is enough."""
    old, tools = work.target.prefix.generation(record.generation), work.tools
    with tools.step(PACKAGES, f"carrying over from generation {old.number}") as step:
        if packages:
            carry_over(old, record, work.generation, made.excluded, tools.uv, step)
        _report_left_checkouts(work, record)
        return bytecode.inherit(old, work.generation, tools.env, step) and set(made.imports) <= set(
            record.imports
        )


def _bytecode_key(work: BuildContext, made: Installed) -> object:
    digests = sorted(package.sha256 or package.name for package in made.packages)
    return {"python": work.target.python.abi, "packages": digests, "imports": made.imports}


def write_bytecode(work: BuildContext, made: Installed) -> None:
    if not made.imports:
        return
    tools, generation = work.tools, work.generation
    cached = tools.cache.find("bytecode", _bytecode_key(work, made))
    with tools.step("bytecode", "taking it from the cache" if cached else "compiling") as step:
        if cached:
            bytecode.unpack(cached[0], generation)
        # A checkout lies outside the venv, and so is not in the cache's copy.
        if not cached or any(package.origin == "editable" for package in made.packages):
            bytecode.compile_imports(generation, made.imports, work.jobs, tools.env, step)


def share_bytecode(work: BuildContext, made: Installed) -> None:
    """Best called after verification, whose imports add what following import statements missed."""
    cache, key = work.tools.cache, _bytecode_key(work, made)
    if made.imports and cache.shares and not cache.shared_has("bytecode", key):
        with (
            work.tools.step("bytecode", "sharing it"),
            cache.keeping("bytecode", key, "bytecode.zip") as path,
        ):
            bytecode.pack(work.generation, path)


def _report_left_checkouts(work: BuildContext, record: Installed) -> None:
    """Edits stay in the checkout of the old commit, and the user should know."""
    old = work.target.prefix.generation(record.generation)
    for stage in built_in_stages().values():
        if not (name := stage.folder) or not (old.path / name / ".git").exists():
            continue
        before, component = (old.path / name).resolve(), record.components.get(stage.name)
        left = before != (work.generation.path / name).resolve()
        if left and component and component.commit and work.tools.git.has_changes(before, component.commit):
            console.warn(f"{name} has moved on to another commit. Your changes are kept in {before}")
