import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from rocm_jax_install.base import console
from rocm_jax_install.base.text import format_table
from rocm_jax_install.commands._options import json_option, mirror_option
from rocm_jax_install.env.child_env import user_variables
from rocm_jax_install.fetching import mirrors
from rocm_jax_install.install import availability
from rocm_jax_install.manifests import loader
from rocm_jax_install.manifests.loader import Manifest
from rocm_jax_install.manifests.release import Release
from rocm_jax_install.stages.jax import Jax
from rocm_jax_install.stages.maxtext import MaxText
from rocm_jax_install.stages.rocm import Rocm
from rocm_jax_install.stages.te import TransformerEngine


def _facts(manifest: Manifest) -> dict[str, Any]:
    """Those of a release on the site's ROCm are for the first version, and `for_rocm` has them for each."""
    variants = (loader.load(str(manifest.path), version).release for version in manifest.rocm_versions)
    return {**_release_facts(manifest.release), "for_rocm": list(map(_release_facts, variants))}


def _release_facts(release: Release) -> dict[str, Any]:
    maxtext, rocm, jax = MaxText.spec_in(release), Rocm.spec_in(release), Jax.spec_in(release)
    te, expires = TransformerEngine.spec_in(release), availability.expiry(release)
    return {
        "name": release.name,
        "default": release.name == loader.DEFAULT_RELEASE,
        "description": release.description,
        "rocm": rocm and rocm.version,
        "site_rocm": bool(rocm and rocm.system),
        "jax": jax and jax.version,
        "te": te and te.version,
        "maxtext": maxtext and (maxtext.source.ref if maxtext.source else maxtext.version),
        "glibc": release.host.glibc,
        "prebuilt_te_glibc": te.glibc if te and te.core else None,
        "nightly": availability.nightly_parts(release),
        "expires": expires.isoformat() if expires else None,
        "unconfirmed": release.unconfirmed,
    }


def _row(facts: dict[str, Any]) -> list[str]:
    te_floor = facts["prebuilt_te_glibc"] not in (None, facts["glibc"])
    return [
        f"{facts['name']} (default)" if facts["default"] else facts["name"],
        f"the site's {facts['rocm']}" if facts["site_rocm"] else facts["rocm"] or "-",
        facts["jax"],
        (facts["te"] or "-").partition("+")[0],
        (facts["maxtext"] or "-")[:9],
        facts["glibc"] + (f" (prebuilt TE: {facts['prebuilt_te_glibc']})" if te_floor else ""),
        ", ".join(facts["nightly"]) or "none",
        f"about {facts['expires']}" if facts["expires"] else "unknown" if facts["nightly"] else "-",
    ]


def _check(releases: list[Release], rules: dict[str, str], as_json: bool) -> int:
    site_rules = {source: to for release in releases for source, to in release.mirrors.items()}
    with tempfile.TemporaryDirectory(prefix="rocm-jax-check-") as scratch:
        asker = availability.Asker(mirrors.normalised(site_rules | rules), user_variables(), Path(scratch))
        answers = {}
        for release in releases:
            with console.step(release.name, "asking the servers"):
                answers[release.name] = asker.ask(release)
    if as_json:
        listed = [{"name": name, "artefacts": list(map(asdict, found))} for name, found in answers.items()]
        console.emit_json({"releases": listed})
    for name, found in {} if as_json else answers.items():
        missing = [answer for answer in found if answer.state != "there"]
        console.emit(f"{name}: {len(found) - len(missing)} of {len(found)} pinned artefacts are there")
        for answer in missing:
            console.emit(console.plain(f"  {answer.state}: {answer.artefact}: {answer.detail}"))
    return int(any(answer.state != "there" for found in answers.values() for answer in found))


def _administrator(release: Release) -> str:
    blocks = ["\n".join([f"# {topic}", *commands]) for topic, commands in release.administrator.items()]
    return "\n\n".join([f"# For an administrator, as root. {release.name} runs none of these.", *blocks])


@click.command("releases", short_help="List the releases on offer.")
@click.argument("names", nargs=-1, metavar="[NAME|FILE]...")
@click.option("--release", "more", multiple=True, hidden=True)
@click.option("--check", is_flag=True, help="Ask the servers whether every pinned artefact is still there.")
@click.option("--show", metavar="NAME|FILE", help="Print a manifest with its inheritance resolved.")
@click.option("--admin", metavar="NAME|FILE", help="Print the optional commands that need root.")
@click.option("--schema", is_flag=True, help="Print the manifests' JSON Schema.")
@mirror_option
@json_option
def command(
    names: tuple[str, ...],
    more: tuple[str, ...],
    check: bool,
    show: str | None,
    admin: str | None,
    schema: bool,
    mirror_rules: tuple[str, ...],
    as_json: bool,
) -> int:
    """List the shipped releases, or the named ones, with their versions and how long they will last."""
    if schema:
        console.emit_json(loader.json_schema())
    elif show and as_json:
        import tomli

        console.emit_json(tomli.loads(loader.load(show).as_toml()))
    elif show:
        console.emit(loader.load(show).as_toml().rstrip())
    elif admin:
        console.emit(_administrator(loader.load(admin).release))
    else:
        manifests = [loader.load(name) for name in (*names, *more) or loader.shipped_names()]
        if check:
            return _check([each.release for each in manifests], mirrors.parse(mirror_rules), as_json)
        listed = list(map(_facts, manifests))
        if as_json:
            console.emit_json({"releases": listed})
        else:
            heading = ["RELEASE", "ROCM", "JAX", "TE", "MAXTEXT", "GLIBC", "NIGHTLIES", "EXPIRES"]
            rows = [_row(each) for facts in listed for each in facts["for_rocm"] or [facts]]
            console.emit(format_table([heading, *rows]))
    return 0
