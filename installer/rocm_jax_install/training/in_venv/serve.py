"""Usage: python serve.py MODULE MARK

Gives each line of JSON on stdin to the module's `answer`, and prints the reply after MARK.
"""

import importlib
import json
import logging
import os
import sys
from pathlib import Path

# Last, so that none of the installer's own dependencies hides one of the generation's.
sys.path[:] = [*sys.path[1:], str(Path(__file__).parents[3])]

from rocm_jax_install.base.errors import BadInput, Failure  # noqa: E402


def main(name: str, mark: str) -> None:
    os.environ.update(JAX_PLATFORMS="cpu", DECOUPLE_GCLOUD="TRUE", XLA_FLAGS="")
    module = importlib.import_module(f"rocm_jax_install.training.in_venv.{name}")
    getattr(module, "warm_up", lambda: None)()
    logging.disable()
    for line in sys.stdin:
        try:
            reply = module.answer(json.loads(line))
        except BadInput as refusal:
            reply = {"refusal": refusal.summary, "hint": refusal.hint}
        except Failure as failure:
            reply = {"failure": failure.summary, "hint": failure.hint}
        except Exception as error:
            reply = {"failure": f"{type(error).__name__}: {error}"[:300]}
        print(f"\n{mark}{json.dumps(reply, default=str)}", flush=True)
    # The threads of a data set that was left half read can block a normal exit.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
