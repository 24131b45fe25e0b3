"""Fetching, hashing and unpacking ROCm."""

import contextlib
import gzip
import os
import random
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from measure import report, spread, timed
from uv import find_uv_bin

import cli
from sites import Site, python312
from standins import TARBALL, Server, make_certificates

REAL_WHEELS = [
    "jax-rocm7-pjrt==0.10.0",
    "jax-rocm7-plugin==0.10.0",
    "jaxlib==0.10.0",
    "tensorflow-cpu==2.21.0",
]
SKELETON = TARBALL.format(family="multiarch")
MB = 10**6


def real_payload(world, payloads):
    """The stand-in ROCm tree, with PyPI's ROCm plugin and jaxlib, and TensorFlow's many headers."""
    path, tree = payloads / "real.tar.gz", payloads / "tree"
    if not path.exists():
        tree.mkdir(exist_ok=True)
        subprocess.run(["tar", "-xzf", world.path(SKELETON), "-C", tree], check=True)
        install = ["pip", "install", "--quiet", "--no-cache", "--no-deps", "--python", python312()]
        subprocess.run(
            [find_uv_bin(), "--no-config", *install, "--target", tree / "share", *REAL_WHEELS], check=True
        )
        (tree / "share/tensorflow/include").rename(tree / "include/tensorflow")
        shutil.rmtree(tree / "share/tensorflow")
        subprocess.run(["tar", "-czf", f"{path}.part", "-C", tree, "."], check=True)
        sizes = [each.lstat().st_size for each in tree.rglob("*") if not each.is_dir()]
        (payloads / "real.txt").write_text(f"{sum(sizes) / MB:.0f} MB in {len(sizes)} files")
        os.rename(f"{path}.part", path)
        shutil.rmtree(tree)
    print(f"Tarball: {path.stat().st_size / MB:.0f} MB, unpacking to {(payloads / 'real.txt').read_text()}")
    return path


@contextlib.contextmanager
def serving(path, *tls):
    command = [sys.executable, Path(__file__).with_name("file_server.py"), path, *tls]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http{'s' if tls else ''}://127.0.0.1:{server.stdout.readline().strip()}"
        finally:
            server.terminate()


def ours(world, folder, url, authority=None):
    """(the whole command's seconds; its peak memory in MB; its CPU seconds)."""
    with Server(world) as server, Site(world, server, folder / "ours") as site:
        site.install("venv", "--no-verify", release=site.manifest(extra='remove = ["rocm.packages"]'))
        command = [*cli.PROGRAM, "rocm", "--no-verify", "--json", "--prefix", site.prefix]
        # The stand-ins' rule would catch an HTTPS URL.
        command += [*site.mirrors, "--mirror", f"{url}={url}"]
        env = cli.environment({**site.env, "THEROCK_TARBALL": url, "SSL_CERT_FILE": authority})
        os.sync()
        started = time.monotonic()
        child = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output = child.stdout.read()
        assert output, child.stderr.read().decode()
        usage = os.wait4(child.pid, 0)[2]
        seconds = time.monotonic() - started
    shutil.rmtree(folder / "ours")
    return seconds, usage.ru_maxrss * 1024 / MB, usage.ru_utime + usage.ru_stime


def guide(folder, url, steps):
    (folder / "guide/rocm").mkdir(parents=True)
    seconds = timed(["sh", "-ec", steps, url], cwd=folder / "guide")
    shutil.rmtree(folder / "guide")
    return seconds


def compare(world, folder, payloads, rounds):
    payload, certificates = real_payload(world, payloads), make_certificates(folder / "tls")
    authority = certificates.authority
    wget = f'wget -q --no-proxy --ca-certificate={shlex.quote(str(authority))} -O therock-dist.tar.gz "$0"'
    whole = f"{wget}; tar -xzf therock-dist.tar.gz -C rocm"
    with serving(payload) as plain, serving(payload, *certificates.tls) as secure:
        for work, server, label, steps, target in [
            ("ROCm, fast link", f"{plain}/0/0", "the guide", whole, "2.5x or more"),
            ("ROCm, fast link, HTTPS", f"{secure}/0/0", "the guide", whole, "2.5x or more"),
            ("ROCm at 100 MB/s", f"{plain}/100/0", "the download alone", wget, "1.25x or less"),
            ("ROCm at 20 MB/s for each connection", f"{plain}/0/20", "the guide", whole, "3x or more"),
        ]:
            url = f"{server}/therock.tar.gz"
            runs = [
                (guide(folder, url, steps), ours(world, folder, url, authority)[0]) for _ in range(rounds)
            ]
            theirs, own = zip(*runs, strict=True)
            pair = [(label, theirs), ("ours", own)]
            report(work, *(pair if steps == whole else pair[::-1]), target)


def synthetic(world, path, count, size):
    """The stand-in ROCm tree and `count` more files. gzip streams join, so the content is packed once."""
    chance = random.Random(1)
    content = gzip.compress(b"".join(chance.randbytes(128) * 4 for _ in range(size // 512)), 1)
    with path.open("wb") as file:
        for number in range(count):
            member = tarfile.TarInfo(f"./share/{number // 500}/{number}")
            member.size = size
            file.write(gzip.compress(member.tobuf(), 1) + content)
        file.write(world.path(SKELETON).read_bytes())
    return path


def scale(world, folder, payloads, rounds):
    for work, sizes in [
        ("Ten times the bytes (1 and 10 GB)", [(125, 8_000_000), (1250, 8_000_000)]),
        ("Ten times the files (20,000 and 200,000)", [(20_000, 1024), (200_000, 1024)]),
    ]:
        paths = [synthetic(world, folder / f"{count}.tar.gz", count, size) for count, size in sizes]
        with serving(paths[0]) as first, serving(paths[1]) as second:
            runs = [
                [ours(world, folder, f"{url}/0/0/therock.tar.gz") for url in (first, second)]
                for _ in range(rounds)
            ]
        (small, small_peak, small_cpu), (large, large_peak, large_cpu) = (
            zip(*each, strict=True) for each in zip(*runs, strict=True)
        )
        report(work, ("large", large), ("small", small), "11x or less")
        # A disk that slows down after a burst shows in the first ratio only.
        report("    in CPU time", ("    large", large_cpu), ("small", small_cpu))
        print(
            f"    peak memory: large {spread(large_peak, ' MB')}, small {spread(small_peak, ' MB')}",
            flush=True,
        )
        for path in paths:
            path.unlink()
