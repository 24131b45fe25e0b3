"""Usage: python compile_imports.py JOBS MODULE...

Writes bytecode for these modules and all that they import at their top level, without running any of them.
"""

import dis
import functools
import gc
import importlib.machinery
import importlib.util
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType

_IMPORT = dis.opmap["IMPORT_NAME"]
_JUMP_IF_FALSE = dis.opmap["POP_JUMP_IF_FALSE"]
_NO_EFFECT = {dis.opmap.get("CACHE"), dis.opmap.get("TO_BOOL")}
# The low bit of LOAD_ATTR's argument is a flag.
_NAME_SHIFTS = {dis.opmap["LOAD_NAME"]: 0, dis.opmap["LOAD_ATTR"]: 1}
_BATCH = 8


@functools.cache
def find(name: str) -> ModuleSpec | None:
    """As importlib.util.find_spec, which would import the parent packages."""
    parent, _, last = name.rpartition(".")
    if not parent:
        return None if name == "__main__" else importlib.util.find_spec(name)
    package = find(parent)
    folders = list(package.submodule_search_locations or ()) if package else []
    # By its last name alone, as a namespace package would look for its parent among the imported modules.
    return importlib.machinery.PathFinder.find_spec(last, folders) if folders else None


def instructions(code: CodeType, end: int) -> Iterator[tuple[int, int, int]]:
    """The offset, opcode and argument of each. `dis.get_instructions` would add a fifth to the compiling."""
    data, high_bits = code.co_code, 0
    for offset in range(0, end, 2):
        if (opcode := data[offset]) == dis.EXTENDED_ARG:
            high_bits = (high_bits | data[offset + 1]) << 8
        elif opcode not in _NO_EFFECT:
            yield offset, opcode, high_bits | data[offset + 1]
            high_bits = 0


def imports_of(code: CodeType, package: str) -> Iterator[str]:
    """Every name that the top level may import, whether a module or not, less those for type checkers."""
    skip_to, before_last, last = 0, (0, 0), (0, 0)
    for offset, opcode, argument in instructions(code, code.co_code[::2].rfind(_IMPORT) * 2 + 2):
        if offset < skip_to:
            continue
        if opcode == _JUMP_IF_FALSE and last[0] in _NAME_SHIFTS:
            if code.co_names[last[1] >> _NAME_SHIFTS[last[0]]] == "TYPE_CHECKING":
                skip_to = offset + 2 + 2 * argument
        elif opcode == _IMPORT:
            level = code.co_consts[before_last[1]] if before_last[0] in dis.hasconst else before_last[1]
            base = package.rsplit(".", level - 1)[0] if level else ""
            module = ".".join(filter(None, (base, code.co_names[argument])))
            yield module
            yield from (f"{module}.{name}" for name in code.co_consts[last[1]] or ())
        before_last, last = last, (opcode, argument)


def compile_modules(names: list[str]) -> set[str]:
    """Returns the modules that these import."""
    wanted = set()
    for name in names:
        parent, spec = name.rpartition(".")[0], find(name)
        wanted.add(parent)
        if spec and isinstance(spec.loader, SourceFileLoader):
            try:
                code = spec.loader.get_code(spec.name)
            except (SyntaxError, ValueError, OSError):
                continue  # Judging the stack is verification's job.
            assert code is not None
            wanted.update(imports_of(code, name if spec.submodule_search_locations else parent))
    return wanted - {""}


def prepare_worker() -> None:
    gc.disable()
    warnings.simplefilter("ignore")


def main(jobs: int, modules: list[str]) -> None:
    seen = set(modules)
    with ProcessPoolExecutor(jobs, initializer=prepare_worker) as pool:
        running = {pool.submit(compile_modules, [name]) for name in seen}
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            new = {name for each in done for name in each.result()} - seen
            seen |= new
            found = sorted(filter(find, new))
            batches = (found[start : start + _BATCH] for start in range(0, len(found), _BATCH))
            running |= {pool.submit(compile_modules, batch) for batch in batches}


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
