"""The rules of each MLPerf Training benchmark.

The figures are those of mlcommons/logging at 7bbf7926: benchmark_meta.py, rcp_checker/rcp_checker.py and
compliance_checker/training_*/*.yaml.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Target:
    """The quality that one evaluation must reach."""

    at_least: float = -math.inf
    at_most: float = math.inf

    def met_by(self, value: float) -> bool:
        return self.at_least <= value <= self.at_most

    def __str__(self) -> str:
        return f"{self.at_least if self.at_most == math.inf else self.at_most:g}"


@dataclass(frozen=True)
class Benchmark:
    runs: int
    # By the metric's name. One evaluation must meet them all.
    targets: Mapping[str, Target] = field(default_factory=dict)
    # The key of an evaluation's metadata that says how far training had come.
    progress: str = "epoch_num"
    # Runs left out at each end of the mean.
    dropped: int = 1
    # Samples by which runs may beat the references' statistical minimum.
    allowance: int = 0


def _language_model(runs: int, loss: float, allowance: int = 0) -> Benchmark:
    return Benchmark(runs, {"loss": Target(at_most=loss)}, "samples_count", allowance=allowance)


BENCHMARKS = {
    "bert": Benchmark(10, {"accuracy": Target(0.72)}),
    "deepseekv3_671b": _language_model(3, 3.6),
    "dlrm_dcnv2": Benchmark(10, {"AUC": Target(0.80275)}),
    "flux1": Benchmark(10, {"loss": Target(at_most=0.586)}, "samples_count"),
    "gnn": Benchmark(10, {"accuracy": Target(0.72)}),
    "gpt3": Benchmark(3, {"loss": Target(at_most=2.69)}),
    "gpt_oss_20b": _language_model(10, 3.34),
    "llama2_70b_lora": _language_model(10, 0.925),
    # It is evaluated only every 46,080 samples, so the checker allows one evaluation less.
    "llama31_405b": _language_model(3, 5.6, allowance=46_080),
    "llama31_8b": _language_model(10, 3.3),
    "maskrcnn": Benchmark(5, {"BBOX": Target(0.377), "SEGM": Target(0.339)}),
    "qwen35_397b_grpo": Benchmark(3, {"accuracy": Target(math.nextafter(0.69, 1))}, "samples_count"),
    "resnet": Benchmark(5, {"accuracy": Target(0.759)}),
    "retinanet": Benchmark(5, {"mAP": Target(0.34)}),
    "rgat": Benchmark(10, {"accuracy": Target(0.72)}),
    "rnnt": Benchmark(10, {"word error rate": Target(at_most=0.058)}),
    "ssd": Benchmark(5, {"mAP": Target(0.34)}),
    "stable_diffusion": Benchmark(10, {"FID": Target(at_most=90), "CLIP": Target(0.15)}, "samples_count"),
    "unet3d": Benchmark(40, {"DICE": Target(0.908)}, dropped=4),
}
# The fewest runs that leave one when both ends are dropped.
UNKNOWN = Benchmark(3)
# By division: the time that may pass untimed, from init_start to init_stop.
MOST_INIT_MINUTES = {"closed": 30, "open": 240}
