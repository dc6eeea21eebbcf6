"""Spare experts in a real job of two processes whose router is skewed: advised, predicted, measured and validated.

    python -m benchmarks.spares [--repeats N] [--set KEY=VALUE]... [--out FOLDER]

A first run gives the advice. Then runs without and with the copies take turns, a step each, since a shared machine's
speed drifts by more than the gain. Each prediction is made from the run without copies alone.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from benchmarks.faults import Fault, run_command, train
from benchmarks.turns import Trainee, take_turns
from moescope.planning.config import load_config

STEPS = 20
# Wide experts behind little attention, so that they are most of the step.
SETTINGS = (
    "parallel.ep=2", "model.num_layers=2", "model.hidden_size=256", "model.expert_width=1024", "model.init_std=0.01",
    "train.micro_batch=8", "train.global_batch=32", f"train.steps={STEPS}", "optimizer.lr=1e-4", "record.memory_step=0",
    "record.routing_tokens=0",
)  # fmt: skip
SKEW = Fault("skewed_router", 0.7, rank=0)
WARM_UP_STEPS, TOLERANCE = 2, 0.15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        met = compare(options.out or Path(scratch), [*SETTINGS, *options.set], options.repeats)
    print("met" if met else "MISSED")


def compare(folder: Path, settings: list[str], repeats: int) -> bool:
    findings = ask("diagnose", train(folder / "first", settings, SKEW))
    actions = " ".join(row["action"] for row in findings if row["cause"] == "expert_imbalance")
    if not (advice := re.search(r"parallel\.spare_experts=\d+", actions)):
        print(f"diagnose advised no copies: {actions or 'it found no imbalance'}")
        return False
    predicted, measured, validated = [], [], []
    print("advised                    step ms  predicted  measured  validate")
    for repeat in range(repeats):
        before, after = folder / f"without-{repeat}", folder / f"with-{repeat}"
        take_turns({"without": trainee(before, settings), "with": trainee(after, [*settings, advice[0]])}, STEPS)
        (prediction,) = ask("whatif", before, "--set", advice[0])
        predicted.append(1 - prediction["predicted_ms"] / prediction["measured_ms"])
        measured.append(1 - step_ms(after) / step_ms(before))
        validated.append(moescope("validate", before, after).returncode == 0)
        gains = f"{predicted[-1]:10.1%} {measured[-1]:9.1%}"
        print(f"{advice[0]:26} {step_ms(before):7.0f} {gains}  {'PASS' if validated[-1] else 'FAIL'}", flush=True)
    prediction_gain, gain = statistics.median(predicted), statistics.median(measured)
    print(f"The median gain is {gain:.1%} of the step, and the median prediction {prediction_gain:.1%}.")
    return all(validated) and min(measured) > 0 and abs(prediction_gain - gain) <= TOLERANCE * gain


def trainee(run: Path, settings: list[str]) -> Trainee:
    words = ["train", "tiny-qwen3", "--out", str(run), *(f"--set={setting}" for setting in settings)]
    return Trainee(partial(run_command, words, SKEW), load_config("tiny-qwen3", settings).mesh.size, Path(f"{run}.log"))


def step_ms(run: Path) -> float:
    rows = pq.read_table(run / "metrics").to_pylist()
    return 1000 * statistics.median(row["step_time_s"] for row in rows if row["step"] > WARM_UP_STEPS)


def moescope(*words: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-m", "moescope.cli", *map(str, words)], capture_output=True, text=True)


def ask(*words: object) -> list[dict[str, Any]]:
    done = moescope(*words, "--format", "json")
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout)["rows"]


if __name__ == "__main__":
    main()
