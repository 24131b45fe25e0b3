"""As in MaxText, a step is logged only during the next, and whatever is numbered 0 empties the file."""

import json
import math
import os
import sys


class MetricLogger:
    def __init__(self, config):
        self.config, self.buffered = config, None

    def log_metrics(self, metrics, step, metric_type):
        scalars = metrics["scalar"]
        if metric_type == "train":
            tokens = 1000 if os.environ.get("NNODES", "1") == "1" else 900
            speed = f"seconds: 2.000, TFLOP/s/device: 523.000, Tokens/s/device: {tokens}.000"
            print(
                f"completed step: {step}, {speed}, total_weights: 12000, loss: {scalars['learning/loss']:.3f}"
            )
        elif metric_type == "eval":
            print(f"Completed eval after train step {step}, loss={scalars['eval/avg_loss']:.3f}")

    def write_metrics(self, metrics, step, metric_type="train"):
        self.log_metrics(metrics, step, metric_type)
        if self.config.get("metrics_file"):
            with open(self.config["metrics_file"], "a" if step else "w") as file:
                print(json.dumps({**metrics["scalar"], "step": float(step)}), file=file)
        if math.isnan(metrics["scalar"].get("learning/loss", 0)):
            print("Aborting training due to NaN loss.")
            sys.exit(1)

    def flush(self):
        buffered, self.buffered = self.buffered, None
        if buffered:
            self.write_metrics(*buffered)

    def buffer_and_write_metrics(self, metrics, step):
        self.flush()
        self.buffered = (metrics, step)
