"""The llvm_archive fix-up: hands Bazel the LLVM source that TensorFlow pins.

TensorFlow's own mirror no longer has the archive, and GitHub's varies in compression, so its digest often
fails. The ways round are tried from the most to the least verifiable.
"""

import re
import shutil
from pathlib import Path

from rocm_jax_install.base import files, process
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import BadInput, Failure
from rocm_jax_install.building.build_context import BuildContext
from rocm_jax_install.fetching.git import is_commit
from rocm_jax_install.stages.tf_cpu_fix import TensorFlowWheel
from rocm_jax_install.state.store import Facts

VARIABLE = "PRIMUS_TF_LLVM_ARCHIVE"
_PINS = "third_party/xla/third_party/llvm/workspace.bzl"


def provide(work: BuildContext, repository: str, folder: Path, step: Step) -> Facts:
    """Put `<commit>.tar.gz` into the build's distdir. Returns what to record about it."""
    # As committed: an earlier attempt may have rewritten the digest in this scratch checkout.
    pins = work.tools.git.read(folder / "source", "HEAD", _PINS) or ""
    found = [re.search(rf'LLVM_{name} = "([0-9a-f]+)"', pins) for name in ("COMMIT", "SHA256")]
    _refuse_untested(work, found[1][1] if found[1] else "none")
    if not (found[0] and found[1]):
        step.note(f"the fix-up llvm_archive does not recognise {_PINS}; Bazel fetches LLVM itself")
        return {}
    commit, pinned = found[0][1], found[1][1]
    archive, url = folder / "distdir" / f"{commit}.tar.gz", f"{repository}/archive/{commit}.tar.gz"
    facts = {"llvm_commit": commit, "llvm_url": url, "llvm_sha256": pinned, "llvm_digest_source": "pinned"}
    if own := work.tools.environ.get(VARIABLE):
        if not Path(own).is_file() or files.sha256_of(Path(own)) != pinned:
            raise BadInput(f"{VARIABLE}: {own} is not a file with the sha256 that TensorFlow pins, {pinned}")
        _put(Path(own), archive)
    elif not archive.exists():
        try:
            _put(work.tools.downloader.fetch(url, pinned, step).path, archive)
        except Failure as failure:
            step.note(f"{failure.summary}; making the archive from LLVM's git commit instead")
            _from_git(work, repository, commit, archive, step)
    actual = files.sha256_of(archive)
    files.write_atomically(folder / "source" / _PINS, pins.replace(pinned, actual) + "\n")
    if actual == pinned:
        return facts
    step.note(f"LLVM {commit[:12]} is vouched for by its commit id: sha256 {actual} replaces {pinned}")
    return {**facts, "llvm_url": repository, "llvm_sha256": actual, "llvm_digest_source": "built"}


def _refuse_untested(work: BuildContext, pinned: str) -> None:
    """A commit is the user's own choice, but a branch moves by itself."""
    spec = TensorFlowWheel.spec_in(work.target.release)
    if spec and spec.source and spec.llvm_sha256 not in (None, pinned) and not is_commit(spec.source.ref):
        raise Failure(
            f"TensorFlow's branch {spec.source.ref} has moved to an LLVM that is not this release's",
            details=[f"expected sha256 {spec.llvm_sha256}", f"the branch pins {pinned}"],
            hint="In a manifest, set tensorflow.source.ref to an earlier commit, or tensorflow.llvm_sha256 "
            "to the new digest. `tf_cpu_fix` needs no build.",
        )


def _put(source: Path, archive: Path) -> None:
    with files.staged(archive) as temporary:
        shutil.copyfile(source, temporary)


def _from_git(work: BuildContext, repository: str, commit: str, archive: Path, step: Step) -> None:
    clone = archive.parent.parent / "llvm"
    files.remove(clone)
    try:
        work.tools.git.check_out(f"{repository}.git", commit, clone, step)
    except process.CommandFailed as failure:
        failure.hint = f"Or get {archive.name} elsewhere, and name it in {VARIABLE}."
        raise
    with files.staged(archive) as temporary:
        work.tools.git.archive(clone, commit, f"llvm-project-{commit}", temporary, step)
    files.remove(clone)
