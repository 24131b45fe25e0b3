"""The unpacker, held against GNU tar, git and the standard library's reader."""

import io
import itertools
import os
import random
import subprocess
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rocm_jax_install.base import files as our_files
from rocm_jax_install.fetching import archive, tar
from standins import make_tarball

FILES = st.dictionaries(
    st.from_regex(r"d[ab]/é?[a-z]{1,120}", fullmatch=True), st.binary(max_size=2000), min_size=1, max_size=5
)


@settings(max_examples=60)
@given(
    files=FILES, size=st.integers(1, 700), compression=st.sampled_from(["gz", "bz2", "xz"]), data=st.data()
)
def test_an_archive_unpacks_in_blocks_of_any_size_and_never_when_cut_short(
    tmp_path, files, size, compression, data
):
    whole = make_tarball(files, compression=compression)
    archive.unpack((whole[at : at + size] for at in range(0, len(whole), size)), tmp_path / "out", "test")
    assert {name: (tmp_path / "out" / name).read_bytes() for name in files} == files
    with pytest.raises(archive.BadArchive):
        archive.unpack([whole[: data.draw(st.integers(0, len(whole) - 1))]], tmp_path / "out", "test")


def listing(root):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        found = path.stat()
        return path.is_dir() or (
            path.read_bytes(),
            found.st_mode & 0o100,
            int(found.st_mtime),
            found.st_nlink,
        )

    return {path.relative_to(root): describe(path) for path in root.rglob("*")}


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "tree"
    deep = root / ("a" * 60) / ("b" * 60)
    deep.mkdir(parents=True)
    (root / "empty folder").mkdir()
    (deep / ("c" * 60)).write_text("a name that needs ustar's second field")
    (root / "größe").write_bytes(bytes(512))
    (root / os.fsdecode(b"latin-\xe9")).touch()
    (root / "library.so").write_bytes(random.Random(1).randbytes(20 << 20))
    (root / "library.so").chmod(0o755)
    (root / "library.so.1").hardlink_to(root / "library.so")
    (root / "link").symlink_to("library.so")
    return root


@pytest.mark.parametrize("dialect", ["gnu", "oldgnu", "posix", "ustar"])
def test_what_gnu_tar_packs_comes_back_the_same(tmp_path, tree, dialect):
    if dialect != "ustar":
        (tree / ("n" * 200)).write_text("a long name")
        (tree / "long link").symlink_to("n" * 200)
        os.utime(tree / "größe", (-1000, -1000))
    subprocess.run(["tar", f"--format={dialect}", "-cf", tmp_path / "x.tar", "-C", tree, "."], check=True)
    archive.unpack(our_files.read_blocks(tmp_path / "x.tar"), tmp_path / "out", "test", write_behind=True)
    assert listing(tmp_path / "out") == listing(tree)


def test_what_git_packs_comes_back_as_gnu_tar_reads_it(tmp_path, tree):
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@example.org commit -qm a"
    script = f"{commit} && git archive -o ../x.tar HEAD && mkdir ../gnu && tar -xf ../x.tar -C ../gnu"
    subprocess.run(script, shell=True, cwd=tree, check=True)
    archive.unpack(our_files.read_blocks(tmp_path / "x.tar"), tmp_path / "out", "test")
    assert listing(tmp_path / "out") == listing(tmp_path / "gnu")


@pytest.mark.parametrize("dialect", ["gnu", "posix"])
def test_a_sparse_file_is_refused_and_not_unpacked_wrongly(tmp_path, dialect):
    subprocess.run(f"truncate -s 1M x && tar -S --format={dialect} -cf x.tar x", shell=True, cwd=tmp_path)
    with pytest.raises(archive.BadArchive, match=r"sparse|not a plain file"):
        archive.unpack(our_files.read_blocks(tmp_path / "x.tar"), tmp_path / "out", "test")


def test_endless_headers_are_refused():
    long_name = tarfile.TarInfo("n" * 200).tobuf(tarfile.GNU_FORMAT)[:1024]
    with pytest.raises(tar.Refused, match="more than 16 headers"):
        next(tar.Reader(itertools.repeat(long_name)).members())


def test_small_files_past_the_background_flush_all_arrive(tmp_path):
    files = {f"{number}": bytes([number]) * 500_000 for number in range(150)}
    archive.unpack([make_tarball(files)], tmp_path / "out", "test", write_behind=True)
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == files


DIALECTS = st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
NAMES = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=300)


@given(
    name=NAMES,
    size=st.integers(0, tar.LARGEST_TREE // 2),
    time=st.integers(-(2**40), 2**40),
    dialect=DIALECTS,
)
def test_a_header_reads_as_it_was_written_even_past_8_gib(name, size, time, dialect):
    written = tarfile.TarInfo(name)
    written.size, written.mtime = size, time
    read = next(tar.Reader(iter([written.tobuf(dialect, "utf-8")])).members())
    assert (read.name, read.kind, read.size, read.modified) == (name, "file", size, time)


@settings(max_examples=300)
@given(dialect=DIALECTS, at=st.integers(0, 3583), byte=st.integers(0, 255))
def test_a_changed_byte_is_refused_or_read_as_the_standard_library_reads_it(tmp_path, dialect, at, byte):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=dialect) as writer:
        for name in ("short", "long" * 30):
            member = tarfile.TarInfo(name)
            member.size = 3
            writer.addfile(member, io.BytesIO(b"abc"))
    changed = bytearray(packed.getvalue())
    changed[at] = byte
    reader = tar.Reader(iter([bytes(changed)]))
    try:
        ours = [(each.name.rstrip("/"), b"".join(reader.content())) for each in reader.members()]
    except tar.Refused:
        return
    with tarfile.open(fileobj=io.BytesIO(changed)) as theirs:
        assert ours == [(each.name.rstrip("/"), theirs.extractfile(each).read()) for each in theirs]
