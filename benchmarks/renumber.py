"""Time and memory of renumbering a model's experts beside `cp`, on a copy of a real model.

    python -m benchmarks.renumber HF_FOLDER SCRATCH_FOLDER

Renumbering has its files on the disk before it names the folder, so `cp` is timed with a sync as well as without.
"""

import random
import shutil
import sys
from pathlib import Path
from statistics import median

from benchmarks.processes import measure
from moescope.planning.placement import Placement, write_placement
from moescope.workflows.expert_tensors import ExpertTensors
from moescope.workflows.model_folder import ModelFolder

REPEATS = 3


def main(folder: Path, scratch: Path) -> None:
    model, target, plan = ModelFolder(folder), scratch / "copy", scratch / "placement.json"
    size = model.num_experts // model.expert_groups
    order = [first + n for first in range(0, model.num_experts, size) for n in random.sample(range(size), size)]
    write_placement(Placement(1, {layer: [order] for layer in ExpertTensors(model).moe_layers}), plan)
    renumber = ["export", str(folder), "--placement", str(plan), "--to", str(target)]
    commands = {
        "cp": ["cp", "-rL", str(folder), str(target)],
        "cp, then sync": ["sh", "-c", 'cp -rL "$0" "$1" && sync "$1"/*', str(folder), str(target)],
        "renumber": [sys.executable, "-m", "moescope.cli", *renumber],
    }
    usages: dict[str, list] = {name: [] for name in commands}
    for _ in range(REPEATS):
        for name, command in commands.items():
            usages[name].append(measure(command))
            shutil.rmtree(target)
    seconds = {name: median(usage.seconds for usage in runs) for name, runs in usages.items()}
    for name, runs in usages.items():
        ratio, peak = seconds[name] / seconds["cp, then sync"], max(usage.peak_mb for usage in runs)
        print(f"{name:14} {seconds[name]:6.2f} s  {ratio:5.2f} × cp with sync  {peak:5.0f} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
