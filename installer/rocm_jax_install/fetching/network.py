"""HTTP, with mirrors, credentials, proxies, bounded retries and TLS that is never turned off."""

from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from rocm_jax_install import __version__
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.base.redact import public_url
from rocm_jax_install.fetching import mirrors

ATTEMPTS = 5
_LONGEST_RETRY_AFTER = 300
# repo.amd.com answers 403 for a path that it does not have.
_GONE = (403, 404, 410)


class Gone(Failure):
    """The server answered, and does not have the file."""


def local_path(url: str) -> Path | None:
    return Path(unquote(urlsplit(url).path)) if url.startswith("file://") else None


def file_name(url: str) -> str:
    return unquote(urlsplit(url).path).rstrip("/").rpartition("/")[2].lstrip(".") or "download"


class Network:
    def __init__(
        self, rules: Mapping[str, str], *, offline: bool, certificates: Path, timeout: float
    ) -> None:
        self.rules, self.offline, self.timeout = rules, offline, timeout
        self._certificates = str(certificates)
        self._credentials: dict[str, tuple[str, str]] = {}
        self._session = requests.Session()
        self._session.headers["User-Agent"] = f"rocm-jax-install/{__version__}"
        retry = Retry(
            total=ATTEMPTS - 1,
            other=0,
            backoff_factor=0.25,
            status_forcelist=(408, 429, 500, 502, 503, 504),
            retry_after_max=_LONGEST_RETRY_AFTER,
            raise_on_status=False,
        )
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(max_retries=retry, pool_maxsize=64))

    def route(self, url: str) -> str:
        """The URL after the mirror rules."""
        return mirrors.rewrite(url, self.rules)

    def learn_credentials(self, url: str) -> None:
        """Use an index's credentials for its files too, whose URLs carry none."""
        parts = urlsplit(url)
        if parts.username:
            origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
            self._credentials[origin] = (unquote(parts.username), unquote(parts.password or ""))

    def require_online(self, what: str) -> None:
        if self.offline:
            raise Failure(
                f"{public_url(what)} is not in the cache, and this run is offline",
                hint="Run it once with the network, or bring a bundle or a --cache that has it.",
            )

    def get(self, url: str, headers: Mapping[str, str]) -> requests.Response:
        """A successful response whose body has not been read yet."""
        self.require_online(url)
        routed = self.route(url)
        self.learn_credentials(routed)
        parts = urlsplit(routed)
        parts = parts._replace(netloc=parts.netloc.rpartition("@")[2])
        shown = public_url(routed)
        try:
            response = self._session.get(
                parts.geturl(),
                headers=headers,
                auth=self._credentials.get(f"{parts.scheme}://{parts.netloc}"),
                stream=True,
                timeout=self.timeout,
                verify=self._certificates,
            )
        except requests.exceptions.SSLError as error:
            raise Failure(
                f"The TLS certificate of {shown} is not trusted",
                details=[_root_cause(error)],
                hint="If your site has its own certificate authority, set SSL_CERT_FILE to its PEM file.",
            ) from None
        except requests.RequestException as error:
            raise Failure(
                f"Cannot reach {shown}",
                details=[_root_cause(error)],
                hint="Check the network and https_proxy, or name a mirror with --mirror FROM=TO.",
            ) from None
        if response.ok or response.status_code == 416:
            return response
        response.close()
        status = f"HTTP {response.status_code} {response.reason}"
        if response.status_code in _GONE:
            raise Gone(
                f"{shown} is gone from its server, or closed to you ({status})",
                hint="`rocm-jax-install releases --check` shows which releases can still be installed.",
            )
        raise Failure(f"{shown} answered {status}")

    def size_of(self, url: str) -> int | None:
        """Ask for the first byte only; some mirrors refuse HEAD. Raises Gone if the file is."""
        if path := local_path(self.route(url)):
            if not path.is_file():
                raise Gone(f"{path} does not exist")
            return path.stat().st_size
        with self.get(url, {"Range": "bytes=0-0", "Accept-Encoding": "identity"}) as response:
            refuse_web_page(url, response.headers.get("Content-Type", ""), b"")
            size = response.headers.get("Content-Range", "").rpartition("/")[2]
            size = size or response.headers.get("Content-Length", "")
        return int(size) if size.isdecimal() else None


def refuse_web_page(url: str, content_type: str, start: bytes) -> None:
    if content_type.startswith("text/html") or start.lstrip().lower().startswith(
        (b"<!doctype html", b"<html")
    ):
        raise Failure(
            f"{public_url(url)} answered with an HTML page in place of the file",
            hint="That is usually a proxy's login or block page: check https_proxy, or log in to the proxy.",
        )


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(error)
