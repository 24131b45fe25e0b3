"""Reads the project pages of the manifest's own indexes, to find each pinned file before uv is asked."""

from html.parser import HTMLParser
from urllib.parse import urldefrag, urljoin

import requests
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from rocm_jax_install.base.errors import Failure
from rocm_jax_install.base.redact import public_url
from rocm_jax_install.fetching.cache import Note
from rocm_jax_install.fetching.download import Downloader
from rocm_jax_install.fetching.network import Gone, Network, file_name, local_path
from rocm_jax_install.host.interpreter import Interpreter
from rocm_jax_install.manifests.record import DigestSource
from rocm_jax_install.manifests.schema import ANY_VERSION
from rocm_jax_install.python.lock import Locked, best_file


class NotListed(Gone):
    """The project's page loads and lists its files, but not the pinned one."""


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if tag == "a" and name == "href" and value]


def _page(network: Network, url: str) -> str:
    if folder := local_path(network.route(url)):
        if not (folder / "index.html").is_file():
            raise Gone(f"{folder}/index.html does not exist")
        return (folder / "index.html").read_text(errors="replace")
    try:
        with network.get(url, {"Accept": "text/html"}) as response:
            return response.content.decode(errors="replace")
    except requests.RequestException as error:
        raise Failure(f"Cannot read {public_url(url)}: {error}") from None


def _version_of(url: str, project: str) -> Version | None:
    name = file_name(url)
    try:
        found, version = (
            parse_wheel_filename(name)[:2] if name.endswith(".whl") else parse_sdist_filename(name)
        )
    except ValueError:
        return None
    return version if found == project else None


def _same(found: Version, pinned: str) -> bool:
    return found == Version(pinned) or (
        not Version(pinned).local and Version(found.public) == Version(pinned)
    )


def look_up(network: Network, index: str, project: str, version: str, python: Interpreter) -> Locked:
    """The file of this version that suits this Python."""
    project = canonicalize_name(project)
    page = f"{index.rstrip('/')}/{project}/"
    links = _Links()
    links.feed(_page(network, page))
    digests = {}
    for target in links.targets:
        # A mirror's links that start at its root cannot be told in terms of the original.
        base = network.route(page) if target.startswith("/") else page
        url, fragment = urldefrag(urljoin(public_url(base), target))
        digests[url] = fragment.removeprefix("sha256=") if fragment.startswith("sha256=") else None
    versions = {url: found for url in digests if (found := _version_of(url, project))}
    if not versions:
        raise Failure(
            f"{public_url(network.route(page))} answered with an HTML page that lists no file of {project}",
            hint="That may be a proxy's login or block page: check https_proxy.",
        )
    version = str(max(versions.values())) if version == ANY_VERSION else version
    matching = [url for url, found in versions.items() if _same(found, version)]
    if not matching:
        raise NotListed(
            f"{public_url(page)} no longer lists {project} {version}",
            hint="`rocm-jax-install releases --check` shows which releases can still be installed.",
        )
    best = best_file(matching, python)
    if best is None:
        raise Failure(f"{project} {version} has no file for Python {python.minor} on glibc {python.glibc}")
    source: DigestSource = "index" if digests[best] else "first-use"
    return Locked(project, str(versions[best]), best, digests[best], source, public_url(index))


def find(downloader: Downloader, index: str, project: str, version: str, python: Interpreter) -> Locked:
    """As look_up, but a file that is already in the cache outlives its removal from the index."""
    downloader.network.learn_credentials(downloader.network.route(index))
    key = [public_url(index), canonicalize_name(project), version, python.abi]
    if version != ANY_VERSION and (note := downloader.cache.note("project", key)):
        url, sha256 = note.facts["url"], note.facts.get("sha256")
        if downloader.is_cached(url, sha256) and best_file([url], python):
            source: DigestSource = "index" if sha256 else "first-use"
            return Locked(
                canonicalize_name(project), note.facts["version"], url, sha256, source, public_url(index)
            )
    found = look_up(downloader.network, index, project, version, python)
    facts = {"url": found.url, "version": found.version, **({"sha256": found.sha256} if found.sha256 else {})}
    downloader.cache.write_note("project", key, Note(facts=facts))
    return found
