"""The environment of child processes: proxy and certificate variables, and little else."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from rocm_jax_install.base import files
from rocm_jax_install.base.errors import BadInput, UnfitHost
from rocm_jax_install.env.activation import is_rocm_folder, without_activation
from rocm_jax_install.state.prefix import Prefix

TIMEOUT_VARIABLE = "ROCM_JAX_HTTP_TIMEOUT"
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_CERTIFICATE_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
)
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
)
_PEM_BLOCK = re.compile(rb"-----BEGIN [^-]+-----.+?-----END [^-]+-----", re.DOTALL)
_PASSED = (
    "USER",
    "LOGNAME",
    "HOME",
    "SSH_AUTH_SOCK",
    "GIT_SSH",
    "GIT_SSH_COMMAND",
    "GIT_ASKPASS",
    "NETRC",
    "GIT_CONFIG_GLOBAL",
    "XDG_CONFIG_HOME",
    "SSL_CLIENT_CERT",
    "PYENV_ROOT",
)


def user_variables() -> dict[str, str]:
    """Our environment, without what any env.sh put there."""
    return without_activation(os.environ)


def _without_other_stacks(search_path: str, environ: Mapping[str, str]) -> list[str]:
    active = [
        environ[name].rstrip("/") + "/" for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if environ.get(name)
    ]
    entries = filter(os.path.isabs, search_path.split(":"))
    return [each for each in entries if not each.startswith(tuple(active)) and not is_rocm_folder(each)]


def clean(environ: Mapping[str, str]) -> dict[str, str]:
    """An allow-list. Compilers from modules stay; active venvs, conda and other ROCms go."""
    env = {name: environ[name] for name in _PASSED if name in environ}
    env["LANG"] = "C.UTF-8"
    env["PATH"] = ":".join(_without_other_stacks(environ.get("PATH", ""), environ)) or os.defpath
    if libraries := _without_other_stacks(environ.get("LD_LIBRARY_PATH", ""), environ):
        env["LD_LIBRARY_PATH"] = ":".join(libraries)
    for name in _PROXIES:
        # curl, and so git, reads only the lower-case http_proxy.
        if value := environ.get(name) or environ.get(name.upper()):
            env[name] = env[name.upper()] = value
    return env


def prepend(env: Mapping[str, str], name: str, entries: list[str]) -> dict[str, str]:
    joined = ":".join(dict.fromkeys(filter(None, [*entries, *env.get(name, "").split(":")])))
    return {**env, name: joined} if joined else dict(env)


def http_timeout(environ: Mapping[str, str]) -> int:
    text = environ.get(TIMEOUT_VARIABLE) or "30"
    if not text.isdecimal() or not int(text):
        raise BadInput(f"{TIMEOUT_VARIABLE} must be a number of seconds, not `{text}`")
    return int(text)


def ca_bundle(environ: Mapping[str, str], bundle: Path) -> dict[str, str]:
    """Join the system's CA certificates and the user's into `bundle`; return the variables that name it.

    Each tool reads its own variable, and users set one of them.
    """
    import certifi

    system = next((path for path in _SYSTEM_BUNDLES if os.path.exists(path)), certifi.where())
    named = {environ[name]: name for name in _CERTIFICATE_VARIABLES if environ.get(name)}
    for path, name in named.items():
        if not os.path.exists(path):
            raise BadInput(f"{name}: {path} does not exist")
    sources = [Path(path) for path in dict.fromkeys([system, *named, environ.get("SSL_CERT_DIR") or system])]
    parts = [each for source in sources for each in (source.glob("*.[0-9]") if source.is_dir() else [source])]
    # Each new connection parses the whole bundle, and the sources mostly repeat each other.
    text = b"\n".join(part.read_bytes() for part in parts if part.is_file())
    bundle.write_bytes(b"\n".join(dict.fromkeys(_PEM_BLOCK.findall(text))) + b"\n")
    return dict.fromkeys(_CERTIFICATE_VARIABLES, str(bundle))


def scratch_path(prefix: Prefix, environ: Mapping[str, str]) -> Path:
    parent = environ.get("SRC_DIR") or environ.get("TMPDIR") or "/tmp"
    return Path(os.path.realpath(parent), f"rocm-jax-install-{prefix.identity}")


def make_private(folder: Path) -> None:
    """Make a scratch folder. Its name can be guessed, so one that someone else made is refused."""
    if not files.can_write(folder.parent):
        raise UnfitHost(f"Cannot write to {folder.parent}", hint="Set SRC_DIR to a local folder of yours.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    if not files.claim_folder(folder):
        raise UnfitHost(f"The scratch folder {folder} is not ours", hint="Set SRC_DIR to a folder of yours.")
