"""Prints what MLCommons' own code makes of each result folder: official.py CHECKOUT RULESET FOLDER...

It runs in a Python that has the needs of mlcommons/logging: NumPy, pandas, PyYAML and SciPy.
"""

import contextlib
import io
import json
import logging
import os
import sys

checkout, ruleset, *folders = sys.argv[1:]
sys.path.insert(0, checkout)
logging.disable()

from mlperf_logging.package_checker.seed_checker import SeedChecker  # noqa: E402
from mlperf_logging.rcp_checker import rcp_checker  # noqa: E402
from mlperf_logging.result_summarizer import result_summarizer  # noqa: E402

for folder in folders:
    with contextlib.redirect_stdout(io.StringIO()):
        times, _, minutes, _, _ = result_summarizer._compute_strong_score_standalone(
            os.path.basename(folder), "", False, folder, "training", ruleset, return_full_scores=True
        )
        try:
            passed, _, factor = rcp_checker.check_directory(
                folder, "training", ruleset, False, False, rcp_pass="pruned_rcps"
            )
            rcp = {"passed": passed, "factor": factor}
        except (KeyError, FileNotFoundError):
            # Logs of the open division need not hold what this check reads.
            rcp = None
        seeds_differ = SeedChecker(ruleset).check_seeds(list(times))
    print(json.dumps({"minutes": minutes, "rcp": rcp, "seeds differ": seeds_differ}), flush=True)
