"""Imports the named modules, for the bytecode that this leaves behind. Judging them is verification's job."""

import importlib
import sys

for name in sys.argv[1:]:
    try:
        importlib.import_module(name)
    except Exception as error:
        print(f"{name}: {error}")
