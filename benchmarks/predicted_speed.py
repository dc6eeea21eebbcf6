"""Predicted beside published tokens/s, and how long `estimate --fit` takes at 1,024 GPUs.

    python -m benchmarks.predicted_speed [MODELS]

MODELS is a folder of released configs whose README.md has a table of published training speeds; by default
../shared/models. Those were measured by others with other trainers, under forced balance.
"""

import os
import resource
import statistics
import subprocess
import sys
from pathlib import Path

from moescope.analysis.prediction.nominal import GOOD, POOR, TYPICAL
from moescope.analysis.prediction.ranking import predicted_step, tokens_per_s
from moescope.planning.config import Config, load_config
from moescope.planning.devices import require_device

SHARED = Path(os.environ.get("MOESCOPE_SHARED", Path(__file__).resolve().parents[2] / "shared"))
TARGET_ERROR = 0.25
FIT_GPUS, FIT_TARGET_S = 1024, 10

# The level of nominal.TYPICAL is set so that the median of these is met. They are all the MoE rows of Megatron-Bridge's
# performance summary 26.02 for three systems that the table in MODELS lacks, so that table stays held out.
CALIBRATION = """
| model | GPUs | precision | pp | ep | global batch | microbatch | length | tokens/s per GPU |
|---|---|---|---|---|---|---|---|---|
| DeepSeek-V3 | 256 GB300 | fp8 | 2 | 32 | 4096 | 2 | 4096 | 4612 |
| DeepSeek-V3 | 256 GB200 | fp8 | 4 | 64 | 4096 | 1 | 4096 | 3955 |
| DeepSeek-V3 | 256 B300 | fp8 | 16 | 8 | 4096 | 1 | 4096 | 2983 |
| gpt-oss-120b | 64 GB300 | bf16 | 1 | 64 | 1280 | 4 | 4096 | 19412 |
| gpt-oss-120b | 64 GB200 | bf16 | 1 | 64 | 1280 | 4 | 4096 | 15784 |
| gpt-oss-120b | 64 B300 | bf16 | 1 | 64 | 1280 | 4 | 4096 | 8359 |
| Qwen3-30B-A3B | 8 GB300 | fp8 | 1 | 8 | 512 | 8 | 4096 | 30376 |
| Qwen3-30B-A3B | 8 GB200 | fp8 | 1 | 8 | 512 | 4 | 4096 | 26084 |
| Qwen3-30B-A3B | 8 B300 | fp8 | 1 | 8 | 512 | 8 | 4096 | 29521 |
| Qwen3-235B-A22B | 256 GB300 | fp8 | 4 | 32 | 8192 | 2 | 4096 | 6583 |
| Qwen3-235B-A22B | 256 GB200 | fp8 | 8 | 32 | 8192 | 1 | 4096 | 5448 |
| Qwen3-235B-A22B | 256 B300 | fp8 | 8 | 8 | 8192 | 1 | 4096 | 2691 |
"""


def published_rows(table: str) -> list[dict[str, str]]:
    header, _, *rows = (line.strip("|").split("|") for line in table.splitlines() if line.startswith("|"))
    return [{name.strip(): cell.strip() for name, cell in zip(header, row, strict=True)} for row in rows]


def job(row: dict[str, str]) -> Config:
    """The published mesh and batch, without recompute, which the table does not give."""
    gpus, pp, ep = int(row["GPUs"].split()[0]), int(row["pp"]), int(row["ep"])
    settings = [f"parallel.pp={pp}", f"parallel.ep={ep}", f"parallel.dp={gpus // pp // ep}", "balance.forced=true"]
    settings += [f"train.global_batch={row['global batch']}", f"train.micro_batch={row['microbatch']}"]
    settings += [f"train.seq_len={row['length']}", f"train.precision={row['precision']}", "train.recompute=none"]
    return load_config(row["model"], settings)


def compare(table: str) -> float:
    print("| model | GPUs | precision | published | predicted | low to high | error |\n|---|---|---|--:|--:|--:|--:|")
    errors, inside = [], 0
    for row in published_rows(table):
        config, device = job(row), require_device(row["GPUs"].split()[1])
        published = float(row["tokens/s per GPU"].replace(",", ""))
        low, predicted, high = (
            tokens_per_s(config, predicted_step(config, device, efficiency=efficiency)) / config.mesh.size
            for efficiency in (POOR, TYPICAL, GOOD)
        )
        errors.append(predicted / published - 1)
        inside += low <= published <= high
        print(
            f"| {row['model']} | {row['GPUs']} | {row['precision']} | {published:,.0f} | {predicted:,.0f} "
            f"| {low:,.0f} to {high:,.0f} | {errors[-1]:+.0%} |"
        )
    median = statistics.median(map(abs, errors))
    print(f"\nTokens/s per GPU. Median error {median:.0%} (target: under {TARGET_ERROR:.0%}); ", end="")
    print(f"signed {statistics.median(errors):+.0%}; {inside} of {len(errors)} lie within the range.")
    return median


def fit_seconds(folder: Path) -> float:
    """The CPU time of the whole command, which runs on one core."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "moescope.cli", "estimate", str(folder), "--fit=H100", f"--gpus={FIT_GPUS}"]
    subprocess.run(command, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> int:
    models = Path(sys.argv[1]) if len(sys.argv) > 1 else SHARED / "models"
    print("The rows that set the model's level:\n")
    compare(CALIBRATION)
    print("\nHeld out:\n")
    median = compare((models / "README.md").read_text().partition("## Published training speed")[2])
    seconds = {config.parent.name: fit_seconds(config.parent) for config in sorted(models.glob("*/config.json"))}
    print(f"\n`estimate --fit H100 --gpus {FIT_GPUS}` (target: under {FIT_TARGET_S} s)")
    for name, taken in seconds.items():
        print(f"  {name}: {taken:.1f} s")
    return 0 if median < TARGET_ERROR and max(seconds.values()) < FIT_TARGET_S else 1


if __name__ == "__main__":
    sys.exit(main())
