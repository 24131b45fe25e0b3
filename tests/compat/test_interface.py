"""Programs written against a release keep working: its commands, flags, answers, functions and store keys."""

import importlib
import json

from compat import interface
from compat.samples import SAMPLES, Sandbox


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
    assert interface.store_keys() == released("store-keys")


def test_functions_and_classes_import_from_their_released_paths_with_their_parameters():
    broken = []
    for module, names in released("python").items():
        for name, parameters in names.items():
            thing = getattr(importlib.import_module(module), name, None)
            if thing is None or not interface.accepts(thing, parameters):
                broken.append(f"{module}.{name}")
    assert not broken
