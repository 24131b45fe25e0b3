import click

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import format_size
from rocm_jax_install.commands import _options
from rocm_jax_install.env.child_env import user_variables
from rocm_jax_install.fetching import mirrors
from rocm_jax_install.state import prefix_lock


@click.command("bundle", short_help="Pack the active generation for a machine with no network.")
@click.option("-o", "--output", required=True, metavar="FILE", type=click.Path(), help="The file to write.")
@_options.prefix_option
@_options.cache_option
@_options.mirror_option
@_options.offline_option
@_options.json_option
def command(
    output: str,
    prefix: str | None,
    cache: str | None,
    mirror_rules: tuple[str, ...],
    offline: bool,
    as_json: bool,
) -> None:
    """Pack everything that the active generation was made from. Install it elsewhere with:

    \b
      rocm-jax-install all --bundle FILE --prefix DIR
    """
    from rocm_jax_install.install import bundle, transaction
    from rocm_jax_install.install.request import Request
    from rocm_jax_install.manifests import loader

    place, path = _options.find_prefix(prefix), _options.absolute(output)
    place.require_active()
    if path.is_dir() or not path.parent.is_dir() or not files.can_write(path.parent):
        raise BadInput(f"--output: cannot write a file at {path}")
    shared = _options.absolute(cache) if cache else None
    request = Request(place, cache=shared, mirrors=mirrors.parse(mirror_rules), offline=offline)
    with prefix_lock.writing(place):
        generation = place.require_active()
        rules = loader.load(str(generation.manifest_path)).release.mirrors
        libraries = generation.record().choices.python_libraries
        with transaction.services(request, user_variables(), rules, libraries) as tools:
            header = bundle.create(request, generation, tools, path)
    record, size = header.record, path.stat().st_size
    if as_json:
        facts = record.model_dump(include={"release", "generation", "arch"})
        console.emit_json(
            {
                "path": str(path),
                "bytes": size,
                **facts,
                **header.model_dump(include={"glibc", "python", "has_python"}),
            }
        )
    needs = [f"glibc {header.glibc} or later", *([] if header.has_python else [f"a Python {header.python}"])]
    console.say(f"\nPacked {record.release}, generation {record.generation}: {format_size(size)}.")
    console.say(f"  The other machine needs {' and '.join(needs)}. There, run:")
    console.say(f"\n  rocm-jax-install all --bundle {path.name} --prefix DIR")
