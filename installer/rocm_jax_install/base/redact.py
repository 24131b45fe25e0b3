"""Keeps secrets out of messages, logs and records."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit, urlunsplit

MASK = "***"

_SECRET_WORD = (
    r"(?:HF|ACCESS|AUTH)?TOKEN|SECRETS?|(?:PG)?PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?"
    r"|(?:API|ACCESS|PRIVATE|SECRET|SECRETACCESS|ACCOUNT|STORAGE|WANDB)[_-]?KEY"
)
_SECRET_NAME = re.compile(rf"(^|_)({_SECRET_WORD})(_|$)", re.IGNORECASE)
# Looking for these first spares most lines the slow pattern.
_SECRET_STEMS = ("token", "secret", "pass", "credential", "key", "authorization")
# NAME=value, `name: value`, "name": "value" and --name value, as shells, configs and loggers print them.
_ASSIGNMENT = re.compile(
    rf"(?<![a-z0-9])(?P<name>(?:{_SECRET_WORD}|AUTHORIZATION)(?:[_-][\w-]{{0,40}})?)"
    r"(?P<sign>\\?['\"]?[ \t]{0,40}[=:][ \t]{0,40}|(?= ) )(?:(?:Bearer|Basic) )?(?P<quote>\\?['\"])?"
    r"(?P<value>(?(quote)[^'\"\\\n]+|[^\s'\"\\{\[(][^\s'\"\\]*))",
    re.IGNORECASE,
)
# Where a secret is kept, and a tokenizer's settings.
_NO_SECRET_NAME = re.compile(r"([_-](FILE|PATH|DIR)|TOKEN_(IDS?|TYPE\w*))$", re.IGNORECASE)
# Switches, small numbers, placeholders, and code in a traceback.
_NO_SECRET_VALUE = re.compile(
    r"(true|false|none|null|value|\*+|\.+|-?[\d.]{1,7}|<.*>|[a-z_.]+\(.*|\$\{?[a-z_]+\}?)[.,;)\]}`]*",
    re.IGNORECASE,
)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s'\"]+(?=@)")
_QUERY_SECRET = re.compile(
    r"([?&][\w-]*(?:token|sig|signature|key|secret|password|credential|auth)[\w-]*=)[^&\s'\"#]+",
    re.IGNORECASE,
)
# MaxText has names such as hf_data_processing_test, so an hf_ token needs one long word.
_KNOWN_TOKEN = re.compile(
    r"\b(?:(?:hf(?=\w{0,40}?[A-Za-z0-9]{16})|gh[opsur]|github_pat)_\w{16,}|A[KS]IA[A-Z0-9]{16}\b)", re.ASCII
)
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
    """Mask `secrets`, our own secret variables, URL credentials, well-known tokens and NAME=secret."""
    for value in (*secrets, *_own_secrets()):
        text = text.replace(value, MASK)
    if "://" in text or "?" in text:
        text = _QUERY_SECRET.sub(rf"\1{MASK}", _URL_CREDENTIALS.sub(MASK, text))
    if any(map(text.lower().__contains__, _SECRET_STEMS)):
        text = _ASSIGNMENT.sub(_without_value, text)
    return _KNOWN_TOKEN.sub(MASK, text)


def _without_value(found: re.Match[str]) -> str:
    text, sign, value = found.string, found["sign"], found["value"]
    if sign == " ":
        start = max(found.start() - 80, 0)
        is_assignment = bool(re.search(r"(^|\s)--[\w-]*$", text[start : found.start()])) and value[0] != "-"
    elif "=" in sign or found["quote"]:
        is_assignment = not sign.endswith("= ") or sign.startswith(" ")
    else:
        # Prose has colons too, as in "token: expected a name". Keys are long, and seldom letters alone.
        is_assignment = len(value) >= _SHORTEST_SECRET and not value.rstrip(".,;:").isalpha()
    kept = text[found.start() : found.start("value")]
    if not is_assignment or _NO_SECRET_NAME.search(found["name"]) or _NO_SECRET_VALUE.fullmatch(value):
        # What follows may hold another assignment.
        return kept + _ASSIGNMENT.sub(_without_value, value[:400]) + value[400:]
    return kept + MASK


def public_url(url: str) -> str:
    """The URL without user, password and query: safe to store, and the same after a token is renewed."""
    if "://" not in url:
        return url
    parts = urlsplit(url)
    host = parts.netloc if parts.scheme == "ssh" else parts.netloc.rpartition("@")[2]
    if (host, parts.query, parts.fragment) == (parts.netloc, "", ""):
        return url
    return urlunsplit((parts.scheme, host, parts.path, "", ""))
