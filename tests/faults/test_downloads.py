"""Faults of servers, proxies and the files that they send."""

import gzip
import hashlib
import io
import random
import tarfile
import time

import pytest

from faults.trial import Trial
from rocm_jax_install.fetching import archive
from sites import Site
from standins import BAZELISK, TARBALL, Hardlink, Proxy, Server, Symlink, make_certificates, make_tarball
from standins.proxy import SocksProxy

pytestmark = pytest.mark.slow
PINNED = TARBALL.format(family="gfx94X-dcgpu")
UNPINNED = TARBALL.format(family="gfx950-dcgpu")
HALF = 1_500_000
# What a connection may have received and not yet written.
IN_FLIGHT = 256 << 10
IMPATIENT = {"ROCM_JAX_HTTP_TIMEOUT": "2"}


def starts(server):
    """The first byte of each request for a tarball's content."""
    ranges = [each.headers.get("Range", "bytes=0-") for each in server.requests if "therock" in each.path]
    return [int(each[6:].partition("-")[0]) for each in ranges if each != "bytes=0-0"]


def kept_tarballs(site):
    return [
        *site.prefix.glob("cache/files/*/therock*"),
        *site.prefix.glob("cache/partial/*"),
        *site.prefix.glob("store/rocm*"),
    ]


def kill_halfway(trial, **options):
    site = trial.site
    stall = site.server.fault("therock", "stall", after=HALF)
    running = site.start("rocm", **options)
    running.wait_for(
        lambda: any(
            part.stat().st_size > HALF - IN_FLIGHT for part in site.prefix.glob("cache/partial/*.part")
        )
    )
    running.wait_for(lambda: any(path.is_file() for path in site.prefix.glob("store/.tmp-*/tree/**/*")))
    running.kill9()
    stall.clear()
    trial.assert_unharmed()


def test_01_kill_while_downloading_resumes(trial, server):
    kill_halfway(trial.begin())
    assert "resuming" in trial.finish("rocm")
    assert starts(server)[0] == 0 and HALF // 2 < starts(server)[-1] <= HALF


def test_02_kill_while_unpacking_leaves_no_usable_tree(trial, site):
    kill_halfway(trial.begin())
    assert not list(site.prefix.glob("store/rocm-*"))
    assert site.plan("rocm")["rocm"] == "build"
    trial.finish("rocm")
    assert not list(site.prefix.glob("store/.tmp-*"))


@pytest.mark.parametrize("kind", ["drop", "stall"])
def test_04_a_broken_connection_resumes_in_the_same_run(trial, server, kind):
    trial.begin()
    server.fault("therock", kind, after=1_000_000)
    trial.finish("rocm", env=IMPATIENT)
    first, second, third = starts(server)[:3]
    assert first == 0
    lost = IN_FLIGHT - 1 if kind == "stall" else 0
    assert all(1_000_000 - lost <= gain <= 1_000_000 for gain in (second, third - second))


def test_05_retries_are_bounded_and_honour_retry_after(trial, server):
    trial.begin()
    down = server.fault("therock", "status", status=503)
    assert "503" in trial.fail("rocm")
    assert down.hits == 5
    down.clear()

    busy = server.fault("therock", "status", times=1, status=429, retry_after=2)
    running = trial.site.start("rocm")
    running.wait_for(busy.reached.is_set)
    asked = sum("therock" in each.path for each in server.requests)
    time.sleep(1)
    assert sum("therock" in each.path for each in server.requests) == asked
    assert running.wait() == 0
    trial.assert_as_clean("rocm")


def test_06_a_proxys_page_is_named_and_never_cached(trial, site, server):
    trial.begin()
    page = server.fault("therock", "html")
    assert "HTML page" in trial.fail("rocm", arch="gfx950")
    page.clear()
    # Without the content type that would give it away.
    server.overlay(UNPINNED, "<html><body>Blocked</body></html>")
    assert "HTML page" in trial.fail("rocm", arch="gfx950")
    assert not [path for path in kept_tarballs(site) if "partial" not in str(path)]
    server.restore(UNPINNED)
    trial.finish("rocm", arch="gfx950")


def test_07_a_damaged_archive_is_refused_and_never_cached(trial, site, server, world):
    trial.begin()
    good = world.path(UNPINNED).read_bytes()
    flipped = bytearray(good)
    flipped[HALF] ^= 1
    for url, content, cause in [
        (UNPINNED, good[:HALF], "truncated"),
        (UNPINNED, good[:-4], "truncated"),
        (UNPINNED, bytes(flipped), "damaged"),
        (PINNED, good, "does not match its pinned digest"),
    ]:
        server.overlay(url, content)
        assert cause in trial.fail("rocm", arch="gfx942" if url == PINNED else "gfx950")
        assert not kept_tarballs(site)
        server.restore(url)
    trial.finish("rocm", arch="gfx950")


def test_08_nothing_is_written_outside_the_target(trial, site, server):
    trial.begin()
    outside = site.folder / "outside"
    outside.mkdir()
    trial.write(outside / "mine")
    for members in [
        {"../../../../outside/new": "x"},
        {f"{outside}/new": "x"},
        {"door": Symlink(str(outside)), "door/mine": "x"},
        {"lib": Symlink("../../../../outside")},
        {"link": Hardlink("../../../../outside/mine")},
    ]:
        server.overlay(UNPINNED, make_tarball(members, prefix=""))
        assert "is refused" in trial.fail("rocm", arch="gfx950")
        assert [path.name for path in outside.iterdir()] == ["mine"]
    server.restore(UNPINNED)
    trial.finish("rocm", arch="gfx950")


@pytest.mark.parametrize("cause", ["changed", "ignores Range"])
def test_31_a_download_is_never_spliced(trial, server, world, cause):
    trial.begin()
    if cause == "changed":
        server.overlay(UNPINNED, make_tarball({"a": "a", "padding": random.Random(1).randbytes(2 * HALF)}))
    kill_halfway(trial, arch="gfx950")
    server.restore(UNPINNED)
    if cause == "ignores Range":
        server.fault("therock", "ignore_range")
    assert "resuming" not in trial.finish("rocm", arch="gfx950")
    assert trial.site.record["components"]["rocm"]["sha256"] == world.digest(UNPINNED)


def test_32_a_changed_file_is_refused_until_accepted(trial, site, server, world):
    trial.begin("rocm", arch="gfx950")
    assert site.record["components"]["rocm"]["digest_source"] == "first-use"
    site.run("clean", "--downloads")
    changed = gzip.compress(gzip.decompress(world.path(UNPINNED).read_bytes()), 1)
    digest = hashlib.sha256(changed).hexdigest()
    server.overlay(UNPINNED, changed)
    assert f"--accept-digest {digest}" in trial.fail("rocm", "--force")
    site.install("rocm", "--force", "--accept-digest", digest)
    assert site.record["components"]["rocm"]["sha256"] == digest
    trial.assert_as_clean("rocm", arch="gfx950")
    site.install("rocm", arch="gfx942")
    assert site.record["components"]["rocm"]["digest_source"] == "pinned"


def test_33_the_default_index_never_supplies_an_amd_name(trial, site, server):
    trial.begin()
    server.add_package("jax-rocm7-plugin", "0.10.0+rocm7.14.0", {"impostor.py": ""})
    server.add_package("pulls-rocm", "1.0", requires=["rocm", "transformer-engine-rocm7"])
    server.add_package("rocm-sdk-extra", "9.0")
    server.add_package("pulls-sdk", "1.0", requires=["rocm-sdk-extra"])
    assert "rocm-sdk-extra" in trial.fail("jax", release=site.manifest(extra='packages.pulls-sdk = "1.0"'))
    site.install("jax", release=site.manifest(extra='packages.pulls-rocm = "1.0"'))
    packages = {each["name"]: each["url"] for each in site.record["packages"]}
    assert "pulls-rocm" in packages and not {"rocm", "transformer-engine-rocm7"} & packages.keys()
    assert packages["jax-rocm7-plugin"].startswith("https://repo.amd.com/rocm/whl-multi-arch/")
    assert not (site.site_packages / "impostor.py").exists()
    trial.finish("jax")


def test_34_a_missing_artefact_is_found_before_any_build(trial, site, server):
    trial.begin()
    plugin = "jax_rocm7_plugin-0.10.0+rocm7.14.0-cp312-cp312-manylinux_2_27_x86_64.whl"
    for urls, named in [
        ([f"https://repo.amd.com/rocm/whl-multi-arch/{plugin}"], "jax-rocm7-plugin"),
        ([PINNED, TARBALL.format(family="multiarch")], "therock-dist-linux-multiarch"),
        (["https://github.com/ROCm/rocm-systems.git"], "rocm-systems"),
    ]:
        for url in urls:
            server.remove(url)
        assert named in trial.fail("all")
        assert site.control.names() == []
        for url in urls:
            server.restore(url)
    trial.finish("all")


def test_44_a_proxy_and_a_private_authority_serve_downloads_uv_and_git(world, tmp_path, once):
    certificates = make_certificates(tmp_path)
    with (
        Server(world, tls=certificates.tls) as server,
        Proxy() as proxy,
        Site(world, server, tmp_path) as site,
    ):
        site.env |= {"HTTPS_PROXY": proxy.url, "https_proxy": None, "no_proxy": None, "NO_PROXY": None}
        trusted = {"REQUESTS_CA_BUNDLE": certificates.authority}
        trial = Trial(site, once).begin(env=trusted)
        assert "SSL_CERT_FILE" in trial.fail("rocm", "jax")
        trial.finish("all", env=trusted)
        agents = {each.headers["User-Agent"].partition("/")[0] for each in server.requests}
        assert agents == {"rocm-jax-install", "uv", "git"}
        # With the proxy gone, none of the three may find a way round it.
        proxy_down = {**trusted, "HTTPS_PROXY": server.url.replace("https", "http")}
        before = len(server.requests)
        trial.site.install("tf_source", "--update", env=proxy_down, expect=1)
        assert proxy.requests and len(server.requests) == before


def test_a_socks_proxy_serves_downloads_uv_and_git(site, server):
    with SocksProxy() as proxy:
        others = dict.fromkeys(("http_proxy", "HTTP_PROXY", "no_proxy", "NO_PROXY"))
        site.env |= others | {"all_proxy": proxy.url}
        site.install("rocm", "maxtext", "--no-verify")
    agents = {each.headers["User-Agent"].partition("/")[0] for each in server.requests}
    assert agents == {"rocm-jax-install", "uv", "git"} and proxy.connections >= 3
    site.install("jax", "--no-verify", expect=1)


def _headers(*members):
    return b"".join(member.tobuf(tarfile.GNU_FORMAT) for member in members)


def test_48_an_archive_or_manifest_past_the_limits_is_refused(trial, site, server):
    trial.begin()
    huge, long_name, folder = tarfile.TarInfo("huge"), tarfile.TarInfo("x"), tarfile.TarInfo(".")
    huge.size, folder.type = archive.LARGEST_TREE + 1, tarfile.DIRTYPE
    long_name.type, long_name.size = tarfile.GNUTYPE_LONGNAME, 1 << 33
    many = io.BytesIO()
    with gzip.open(many, "wb", 1) as file:
        for _ in range(archive.MOST_MEMBERS // 1000 + 1):
            file.write(_headers(folder) * 1000)
    # Far less than any of them claims to need.
    small_memory = ["prlimit", f"--data={2 << 30}"]
    for content, limit in [
        (_headers(huge), "500.0 GB"),
        (_headers(long_name), "1 MiB"),
        (many.getvalue(), "250,000"),
    ]:
        server.overlay(UNPINNED, content)
        assert f"limit of {limit}" in trial.fail("rocm", arch="gfx950", wrapper=small_memory)
    manifest = site.manifest(extra="# padding\n" * 200_000)
    assert "limit of 1 MiB" in trial.fail("rocm", release=manifest, expect=2)
    server.restore(UNPINNED)
    trial.finish("rocm", arch="gfx950")


def test_a_large_file_comes_over_several_connections_and_survives_drops(site, server):
    content = random.Random(2).randbytes(40 << 20)
    bazelisk = BAZELISK.format(version="v1.25.0")
    script = site.world.path(bazelisk).read_bytes() + b"\n#" + content.hex().encode()[: 40 << 20]
    server.overlay(bazelisk, script)
    server.fault("bazelisk", "drop", times=4, after=500_000)
    site.install("tf_source", "--no-verify")
    assert site.record["components"]["bazelisk"]["sha256"] == hashlib.sha256(script).hexdigest()
    assert sum("bazelisk" in each.path for each in server.requests) > 10
