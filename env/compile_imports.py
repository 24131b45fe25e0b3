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


def imports_of(code: CodeType, package: str) -> Iterator[str]:
    """Every name that the top level may import, whether a module or not, less those for type checkers."""
    end, skip_to = code.co_code[::2].rfind(_IMPORT) * 2, 0
    recent: list[dis.Instruction] = []
    for each in dis.get_instructions(code) if end >= 0 else ():
        if each.offset > end:
            return
        if each.offset < skip_to or each.opname in ("EXTENDED_ARG", "TO_BOOL"):
            continue
        if each.opname == "POP_JUMP_IF_FALSE" and recent[-1].argval == "TYPE_CHECKING":
            skip_to = each.argval
        elif each.opcode == _IMPORT:
            level, names = recent[-2].argval, recent[-1].argval
            base = package.rsplit(".", level - 1)[0] if level else ""
            module = ".".join(filter(None, (base, each.argval)))
            yield module
            yield from (f"{module}.{name}" for name in names or ())
        recent = [*recent[-1:], each]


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
