"""Keeps secrets out of messages, logs and records."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit, urlunsplit

MASK = "***"

_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|APIKEY|(API|ACCESS|PRIVATE)_KEY)(_|$)",
    re.IGNORECASE,
)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s'\"]+(?=@)")
_QUERY_SECRET = re.compile(
    r"([?&][\w-]*(?:token|sig|signature|key|secret|password|credential|auth)[\w-]*=)[^&\s'\"#]+",
    re.IGNORECASE,
)
_KNOWN_TOKEN = re.compile(r"\b(?:hf|ghp|gho|ghs|github_pat)_[A-Za-z0-9_]{16,}")
# A shorter value, such as "1" or "true", would mask innocent text.
_SHORTEST_SECRET = 8


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def secret_values(*environments: Mapping[str, str]) -> list[str]:
    """The values to mask, the longest first. A path, as in TOKEN_FILE, is no secret."""
    values = {value for env in environments for name, value in env.items() if is_secret_name(name)}
    hidden = (value for value in values if len(value) >= _SHORTEST_SECRET and not os.path.exists(value))
    return sorted(hidden, key=len, reverse=True)


@functools.cache
def _own_secrets() -> list[str]:
    return secret_values(os.environ)


def redact(text: str, secrets: Sequence[str] = ()) -> str:
    """Mask the credentials in URLs, well-known tokens, our own secret variables' values, and `secrets`."""
    for value in (*secrets, *_own_secrets()):
        text = text.replace(value, MASK)
    if "://" in text or "?" in text:
        text = _QUERY_SECRET.sub(rf"\1{MASK}", _URL_CREDENTIALS.sub(MASK, text))
    return _KNOWN_TOKEN.sub(MASK, text)


def public_url(url: str) -> str:
    """The URL without user, password and query: safe to store, and the same after a token is renewed."""
    if "://" not in url:
        return url
    parts = urlsplit(url)
    host = parts.netloc if parts.scheme == "ssh" else parts.netloc.rpartition("@")[2]
    if (host, parts.query, parts.fragment) == (parts.netloc, "", ""):
        return url
    return urlunsplit((parts.scheme, host, parts.path, "", ""))
