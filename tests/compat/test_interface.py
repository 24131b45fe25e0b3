"""What the manual shows keeps working: commands, flags, exit codes, JSON keys and the API."""

import json

from compat import interface
from compat.samples import SAMPLES, Sandbox
from rocm_jax_install import api


def released(name):
    return json.loads((SAMPLES / f"{name}.json").read_text())


def test_every_command_and_flag_remains():
    now = interface.commands()
    gone = {word: set(flags) - set(now.get(word, [])) for word, flags in released("commands").items()}
    assert not {word: flags for word, flags in gone.items() if flags or word not in now}


def test_exit_codes_and_json_keys_remain(tmp_path):
    now = interface.answers(Sandbox(tmp_path).unpack())
    for name, before in released("answers").items():
        lost = set(before["keys"]) - set(now[name]["keys"])
        assert (name, now[name]["exit"], lost) == (name, before["exit"], set())


def test_no_store_key_has_changed():
    """A changed key costs every site that stage's build, which can take hours."""
    now, before = interface.store_keys(), released("store-keys")
    assert {name: now.get(name) for name in before} == before


def test_the_api_keeps_its_names():
    names = "Activation BuildContext BuildSettings CheckCommand Component Description Entry Facts Failure"
    names += " Inputs Needs Provided SiteSettings SourceBuild Stage Step"
    assert set(names.split()) <= set(api.__all__) <= set(vars(api))
