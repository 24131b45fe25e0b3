"""Runs MaxText's own tests inside a generation, as AMD's guide does, without changing its venv."""

import shlex
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from rocm_jax_install.base import console, files, process
from rocm_jax_install.base.errors import BadInput, Failure
from rocm_jax_install.env import child_env
from rocm_jax_install.env.activation import inside
from rocm_jax_install.fetching import mirrors
from rocm_jax_install.python.uv import Uv
from rocm_jax_install.state.prefix import Generation, Prefix

# pytest-csv uses a kind of hook that pytest 9 deprecates. A venv with its own pytest keeps that one.
_PYTEST = "pytest<9"
_PLUGINS = ("pytest-html==4.1.1", "pytest-csv==3.0.0")


@dataclass(frozen=True)
class PytestResult:
    """`exit_code` is pytest's."""

    exit_code: int
    passed: int
    failed: int
    skipped: int
    files: list[str]


def find_checkout(generation: Generation, given: Path | None) -> Path:
    checkout = (given or generation.path / "maxtext").resolve()
    if (checkout / "tests").is_dir():
        return checkout
    if given:
        cause = "it has no tests folder" if given.is_dir() else "there is no such folder"
        raise BadInput(f"--checkout {given} is not a MaxText checkout: {cause}")
    record = generation.record()
    version = next((package.version for package in record.packages if package.name == "maxtext"), None)
    if version is None:
        raise BadInput("MaxText is not installed in this prefix", hint="Run `rocm-jax-install all` first.")
    raise BadInput(
        f"The {record.release} release installs MaxText from its wheel, which has no tests",
        hint=f"Clone https://github.com/AI-Hypercomputer/maxtext at version {version}, "
        "and pass --checkout DIR.",
    )


def report_plugins(prefix: Prefix, generation: Generation, spare: Path, *, offline: bool) -> Path | None:
    """A folder with pytest and its HTML and CSV plugins, or None if the venv's own pytest has to do.

    What they share with the venv has the venv's version. `spare` serves when the prefix is read-only.
    """
    has_pytest = (generation.site_packages / "pytest").is_dir()
    wanted = ["pytest" if has_pytest else _PYTEST, *_PLUGINS]
    key = files.key_of(
        [wanted, generation.site_packages.parent.name, generation.constraints_path.read_text()]
    )
    folder = prefix.cache / f"pytest-{key[:12]}"
    if folder.exists():
        return folder
    folder = folder if files.can_write(folder.parent) else spare / folder.name
    try:
        if offline:
            raise Failure("this run is offline")
        _install(prefix, generation, wanted, folder)
    except Failure as failure:
        if not has_pytest:
            raise Failure(
                f"Cannot install pytest: {failure.summary}",
                details=failure.details,
                hint="Run `test` once where PyPI can be reached; the prefix keeps what it needs.",
            ) from None
        console.warn(f"no HTML or CSV report, as their pytest plugins cannot be installed: {failure.summary}")
        return None
    return folder


def _install(prefix: Prefix, generation: Generation, wanted: list[str], folder: Path) -> None:
    environ = child_env.user_variables()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name, console.step("test", "fetching pytest's plugins") as step:
        scratch = Path(name)
        uv = Uv(
            child_env.clean(environ) | child_env.ca_bundle(environ, scratch / "ca-bundle.pem"),
            cache=scratch / "uv",
            folder=scratch,
            index=mirrors.default_index(prefix.state().mirrors, environ),
            offline=False,
            timeout=child_env.http_timeout(environ),
        )
        # uv splits the name of a constraints file at spaces.
        (scratch / "constraints.txt").write_bytes(generation.constraints_path.read_bytes())
        options = ("--python", generation.python, "--constraints", "constraints.txt", "--link-mode=copy")
        try:
            with files.staged(folder) as target:
                uv.run("pip", "install", "--target", target, *options, *wanted, step=step)
        except OSError:
            # Another `test` may have got there first.
            if not folder.is_dir():
                raise


def _variables(
    checkout: Path, plugins: Path | None, environ: Mapping[str, str], cloud: bool
) -> dict[str, str]:
    # The package was called MaxText before it became maxtext.
    assets = [checkout / name / "assets" for name in ("src/maxtext", "src/MaxText", ".")]
    search_path = [checkout / "src", checkout, plugins, environ.get("PYTHONPATH")]
    return {
        "DECOUPLE_GCLOUD": "FALSE" if cloud else "TRUE",
        "MAXTEXT_REPO_ROOT": str(checkout),
        "MAXTEXT_ASSETS_ROOT": str(next(filter(Path.is_dir, assets), assets[0])),
        "PYTHONPATH": ":".join(str(entry) for entry in search_path if entry),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",
    }


def _with_marker(arguments: Sequence[str]) -> list[str]:
    """pytest heeds only the last -m, so the user's is joined to ours."""
    rest, expression, words = [], "decoupled", iter(arguments)
    for word in words:
        if not word.startswith("-m"):
            rest.append(word)
        elif theirs := word[2:].removeprefix("=") or next(words, ""):
            expression = f"decoupled and ({theirs})"
    return ["-m", expression, *rest]


def run(
    generation: Generation,
    checkout: Path,
    plugins: Path | None,
    folder: Path,
    arguments: Sequence[str],
    *,
    cloud: bool,
    show: Callable[[str], None],
) -> PytestResult:
    """The artefacts go into `folder`, under the guide's names."""
    stem = "tests-report" if cloud else "decoupled-tests-report"
    log = folder / ("maxtext_UT.log" if cloud else "maxtext_decoupled_UT.log")
    page, table, junit = (folder / f"{stem}.{suffix}" for suffix in ("html", "csv", "xml"))
    for stale in (page, table, junit):
        stale.unlink(missing_ok=True)
    # As a setting, `tests` gives way to the paths that the user names.
    words = [str(generation.python), "-m", "pytest", "-v", "-o", "testpaths=tests", f"--junitxml={junit}"]
    if plugins:
        words += [f"--csv={table}", f"--html={page}", "--self-contained-html"]
    words += arguments if cloud else _with_marker(arguments)
    environ = child_env.user_variables()
    variables = _variables(checkout, plugins, environ, cloud)

    with log.open("w", errors="replace", buffering=1) as file:

        def keep(line: str) -> None:
            file.write(console.plain(line) + "\n")

        def tee(line: str) -> None:
            keep(line)
            show(console.plain(line))

        settings = [f"{name}={value}" for name, value in variables.items()]
        keep(f"$ cd {shlex.quote(str(checkout))} && {shlex.join(['env', *settings, *words])}")
        command = inside(generation.env_script, words)
        finished = process.run(command, env=environ | variables, cwd=checkout, check=False, on_line=tee)
    written = [str(path) for path in (page, table, junit, log) if path.exists()]
    return PytestResult(finished.returncode, *_counts(junit), written)


def _counts(junit: Path) -> tuple[int, int, int]:
    """Passed, failed and skipped. An error counts as a failure."""
    try:
        cases = [{part.tag for part in case} for case in ElementTree.parse(junit).iter("testcase")]
    except (OSError, ElementTree.ParseError):
        return 0, 0, 0
    failed = sum(bool(tags & {"failure", "error"}) for tags in cases)
    skipped = sum("skipped" in tags and not tags & {"failure", "error"} for tags in cases)
    return len(cases) - failed - skipped, failed, skipped
