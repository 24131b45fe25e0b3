"""Rewrites URL prefixes, in the same way for downloads, indexes and git."""

import configparser
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.redact import public_url

# As FROM, this stands for the default package index.
DEFAULT_INDEX = "pypi"


def parse(rules: Iterable[str]) -> dict[str, str]:
    mirrors = {}
    for rule in rules:
        source, _, destination = rule.partition("=")
        if not source or not destination:
            raise BadInput(
                f"--mirror: `{rule}` is not FROM=TO",
                hint="For example: --mirror https://repo.amd.com/=https://mirror.example/amd/",
            )
        folder = os.path.expanduser(destination)
        if folder != destination or (not os.path.isabs(folder) and os.path.isdir(folder)):
            destination = os.path.abspath(folder)
        mirrors[source] = destination
    return mirrors


def _is_repository(destination: str) -> bool:
    folder = destination.removeprefix("file://")
    return os.path.isabs(folder) and any(os.path.exists(f"{folder}/{name}") for name in (".git", "HEAD"))


def normalised(mirrors: Mapping[str, str]) -> dict[str, str]:
    """A folder becomes a file URL, and TO ends in a slash exactly when FROM does."""
    result: dict[str, str] = {}

    def broader(source: str) -> dict[str, str]:
        return normalised({other: mirrors[other] for other in mirrors if len(other) < len(source)})

    for source, destination in mirrors.items():
        is_repository = _is_repository(destination)
        source = source.rstrip("/").removesuffix(".git") if is_repository else source
        if destination.startswith("/"):
            destination = Path(destination).as_uri()
        if "://" not in destination and "@" not in destination:
            raise BadInput(f"The mirror of {source}, `{destination}`, is neither a URL nor an absolute path")
        if not destination.endswith((":", "://")):
            destination = destination.rstrip("/")
            if source.endswith(("/", ":")):
                destination += "/"
        result[source] = destination
        if is_repository:
            # It is the same with and without .git, and Primus does not stand for Primus-Turbo.
            result |= {f"{source}.git": destination, f"{source}-": rewrite(f"{source}-", broader(source))}
    # What already lies on a mirror is not rewritten again by a broader rule.
    return {public_url(destination): destination for destination in result.values()} | result


def rewrite(url: str, mirrors: Mapping[str, str]) -> str:
    """The longest matching prefix wins, and is replaced once: git's rule for insteadOf."""
    source = max((source for source in mirrors if url.startswith(source)), key=len, default=None)
    return url if source is None else mirrors[source] + url[len(source) :]


def without_credentials(mirrors: Mapping[str, str]) -> dict[str, str]:
    """The rules that are safe to remember."""
    return {a: b for a, b in mirrors.items() if public_url(a) == a and public_url(b) == b}


def default_index(mirrors: Mapping[str, str], environ: Mapping[str, str]) -> str | None:
    """The site's stand-in for PyPI, from a mirror rule, a variable or pip's configuration."""
    for source, destination in mirrors.items():
        parts = urlsplit(source)
        if source == DEFAULT_INDEX:
            return destination
        if (parts.hostname or "").startswith(f"{DEFAULT_INDEX}."):
            return destination if parts.path.strip("/") else destination.rstrip("/") + "/simple"
    named = (environ.get(name) for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"))
    url = next(filter(None, named), None) or _pip_index(environ)
    return rewrite(url, mirrors) if url else None


def _pip_index(environ: Mapping[str, str]) -> str | None:
    home = Path(environ.get("HOME", "/nonexistent"))
    own = Path(environ.get("XDG_CONFIG_HOME", home / ".config")) / "pip/pip.conf"
    files = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf", str(home / ".pip/pip.conf"), str(own)]
    config = configparser.RawConfigParser(strict=False)
    try:
        config.read([*files, environ.get("PIP_CONFIG_FILE", "")], encoding="utf-8-sig")
    except (configparser.Error, UnicodeDecodeError):
        return None
    keys = [(section, key) for section in ("install", "global") for key in ("index-url", "index_url")]
    return next((config.get(*key) for key in keys if config.has_option(*key)), None)
