"""The cache, mirrors and job count of a run: from its flags, else from what the prefix remembers."""

import os
from collections.abc import Mapping
from pathlib import Path

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.fetching import mirrors
from rocm_jax_install.fetching.cache import Cache
from rocm_jax_install.host import resources
from rocm_jax_install.install.request import Request
from rocm_jax_install.state.prefix import StateFile


def cache_for(request: Request) -> Cache:
    shared = request.cache or request.prefix.state().cache
    if shared and os.path.lexists(shared) and not os.path.isdir(shared):
        raise BadInput(f"--cache: {shared} is not a folder")
    if request.link_packages and not shared:
        raise BadInput("--link-packages needs --cache DIR", hint="The linked files lie in that cache.")
    return Cache(request.prefix.cache, Path(shared) if shared else None)


def mirrors_for(request: Request, manifest_rules: Mapping[str, str]) -> dict[str, str]:
    return mirrors.normalised({**manifest_rules, **(request.mirrors or request.prefix.state().mirrors)})


def jobs_for(request: Request, environ: Mapping[str, str]) -> int:
    text = environ.get("MAX_JOBS", "")
    if text and not request.jobs and not (text.isdecimal() and int(text)):
        raise BadInput(f"MAX_JOBS must be a positive number, not `{text}`")
    return request.jobs or (int(text) if text else resources.jobs_that_fit())


def forced_stages(request: Request, stages: list[str]) -> set[str]:
    return set() if not request.force else set(stages) if "all" in request.words else set(request.named)


def to_remember(request: Request) -> dict[str, object]:
    rules = {"mirrors": mirrors.without_credentials(request.mirrors)} if request.mirrors else {}
    return {**rules, **({"cache": str(request.cache)} if request.cache else {})}


def remember(request: Request) -> StateFile:
    memory = StateFile(request.prefix)
    memory.update(**to_remember(request))
    return memory
