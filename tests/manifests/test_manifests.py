"""Manifests as people write and save them, right and wrong."""

import json
import re

import jsonschema
import pytest
import tomli
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

import cli
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.manifests import loader

GOOD = 'extends = "v26.7"\nname = "lab"\n\n[environment.defaults]\nGREETING = "grüß"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "v26.5"\n[jax]\nverison = "1"', "jax.verison: unknown key. Did you mean `version`?"),
        (
            'extends = "v26.5"\njax.version = 0.10',
            "jax.version: must be a valid string, not '0.1'; put it in quotes",
        ),
        ('extends = "v26.5"\npackages.six = ">=1"', "packages.six.version: '>=1' is not a version"),
        ('extends = "v26.5"\nstages = ["venv", "rcl"]', "stages: must be 'venv'"),
        ('extends = "v26.5"\nfixups.f99 = true', "fixups.f99: unknown key"),
        (
            'extends = "v26.5"\npackages.six = { version = "1", index = "nope" }',
            "packages.six: unknown index `nope`",
        ),
        (
            'extends = "v26.5"\njaxreqs.packages.flax = "0.12.9"',
            "jaxreqs.packages.flax: flax 0.12.9 conflicts with 0.12.2",
        ),
        (
            'extends = "v26.5"\njax.version = "0.11.0"',
            "jax.version: jax 0.11.0 conflicts with jax.plugin.version",
        ),
        (
            'extends = "v26.5"\nenvironment.fixed.HF_TOKEN = "x"',
            "environment.fixed.HF_TOKEN: this looks like a secret",
        ),
        (
            'extends = "v26.5"\nenvironment.fixed."A;B" = "x"',
            "environment.fixed.A;B: 'A;B' is not a variable name",
        ),
        (
            'extends = "v26.5"\nremove = ["te.nothing"]',
            "remove: `te.nothing` is not among the inherited keys",
        ),
        ('extends = "v26.5"\nformat = 2', "format: 2 needs a newer"),
        ('extends = "site.toml"', "extends: this makes a cycle: site.toml -> site.toml"),
        ('extends = "absent.toml"', "extends: there is no release or file `absent.toml`"),
        ('extends = ""', "extends: is empty"),
        ('extends = "."', "extends: `.` is a folder"),
        ('extends = "cpu"\nestimates.jaks = {}', "estimates.jaks: there is no such stage"),
        (
            'extends = "cpu"\nestimates.jax.download.gb = 1',
            "estimates.jax.download.source: this key is required",
        ),
        (
            'extends = "cpu"\nestimates.jax.time = { minutes = [9, 1], source = "a" }',
            "estimates.jax.time.minutes: must be [LEAST, MOST]",
        ),
        ("extends = 5", "extends: must be the name"),
        ("[jax", "this is not valid TOML"),
        ("", "platform: this key is required"),
    ],
)
def test_a_wrong_manifest_is_named_with_its_key_and_changes_nothing(tmp_path, text, message):
    (tmp_path / "site.toml").write_text(text)
    result = cli.run(
        "all", "--prefix", "P", "--arch", "gfx942", "--release", "site.toml", cwd=tmp_path, expect=2
    )
    assert f"error: {tmp_path}/site.toml: {message}" in result.stderr
    assert not (tmp_path / "P").exists()


def test_an_error_names_the_file_that_made_it(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "v26.5"\nhost.glibc = 2')
    (tmp_path / "top.toml").write_text('extends = "base.toml"\nhost.machine = "x86_64"')
    assert "base.toml: host.glibc" in cli.run("releases", "--show", tmp_path / "top.toml", expect=2).stderr


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_manifest_loads_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "clean.toml").write_text(GOOD)
    (tmp_path / "saved.toml").write_bytes(GOOD.replace("\n", newline).encode(encoding))
    clean, saved = (
        cli.run("releases", "--show", tmp_path / name).stdout for name in ("clean.toml", "saved.toml")
    )
    assert saved == clean and "grüß" in saved


def test_a_new_url_does_not_inherit_the_old_digest(tmp_path):
    (tmp_path / "site.toml").write_text(
        'extends = "v26.5"\nucx.archive.url = "https://mirror.example/ucx.tar.gz"'
    )
    assert loader.load(str(tmp_path / "site.toml")).release.ucx.archive.sha256 is None


def test_the_published_schema_is_current_and_fits_the_manifests_and_the_examples(tmp_path):
    schema = json.loads((cli.ROOT / "manifests/schema.json").read_text())
    assert schema == cli.run("releases", "--schema").json, "run: rocm-jax-install releases --schema"
    examples = re.findall(r"```toml\n(.*?)```", (cli.ROOT / "docs/manifests.md").read_text(), re.S)
    assert len(examples) >= 3
    for text in [*examples, *(path.read_text() for path in loader.SHIPPED.glob("*.toml"))]:
        jsonschema.validate(tomli.loads(text), schema)
        (tmp_path / "site.toml").write_text(text)
        loader.load(str(tmp_path / "site.toml"))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"jax": {"verison": "1"}}, schema)


def _keys(table, at=()):
    for key, value in table.items():
        yield (*at, key)
        yield from _keys(value, (*at, key)) if isinstance(value, dict) else ()


KEYS = sorted(_keys(loader.load("v26.10").release.model_dump(exclude_none=True)))
VALUES = st.recursive(
    st.booleans() | st.integers(-5, 5) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=5), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=150)
@given(key=st.sampled_from(KEYS), value=VALUES)
def test_any_value_at_any_key_loads_or_is_refused_by_name(tmp_path, key, value):
    for part in reversed(key):
        value = {part: value}
    (tmp_path / "site.toml").write_text(tomli_w.dumps({"extends": "v26.10", **value}))
    try:
        manifest = loader.load(str(tmp_path / "site.toml"))
    except BadInput as problem:
        assert re.match(r".*\.toml: \w", problem.summary)
    else:
        (tmp_path / "again.toml").write_text(manifest.as_toml())
        assert loader.load(str(tmp_path / "again.toml")).release == manifest.release


def test_a_variable_may_be_written_as_a_number(tmp_path):
    (path := tmp_path / "lab.toml").write_text(
        'extends = "v26.7"\nenvironment.defaults.NCCL_IB_GID_INDEX = 3'
    )
    assert loader.load(str(path)).release.environment.defaults["NCCL_IB_GID_INDEX"] == "3"
