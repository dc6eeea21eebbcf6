"""Time the first `diagnose` of a simulated job of DeepSeek-V3's shape, as a run and as a one-step capture."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.simulator.capture import write_capture
from benchmarks.simulator.jobs import deepseek_v3
from benchmarks.simulator.run_folder import write_run
from benchmarks.simulator.timeline import Playback


def write_source(form: str, ranks: int, folder: Path) -> None:
    draft = folder.with_name(f"{folder.name}-draft-{os.getpid()}")
    if form == "run":
        write_run(Playback(deepseek_v3(ranks)), draft)
    else:
        write_capture(Playback(deepseek_v3(ranks, steps=1)), draft)
    draft.rename(folder)


def time_diagnose(source: Path, slow_rank: int) -> dict[str, float | bool]:
    """With an empty cache. The peak is that of the largest process."""
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer.json")
        command = [sys.executable, "-m", "moescope.cli", "diagnose", str(source), "--format=json", f"--out={answer}"]
        began = time.perf_counter()
        with open(Path(scratch, "stderr"), "w+") as stderr:
            process = subprocess.Popen(command, env=os.environ | {"MOESCOPE_CACHE": scratch}, stderr=stderr)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"diagnose failed:\n{Path(stderr.name).read_text()[-2000:]}")
        rows = json.loads(answer.read_text())["rows"]
        return {
            "wall_s": round(time.perf_counter() - began, 1),
            "cpu_s": round(usage.ru_utime + usage.ru_stime, 1),
            "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2),
            "names_the_slow_rank": [row["rank"] for row in rows if row["cause"] == "slow_rank"] == [slow_rank],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the sources are written, and found again")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1024, 4096], help="multiples of 512")
    parser.add_argument("--form", choices=["run", "capture"], action="append", help="by default both")
    options = parser.parse_args()
    for ranks in options.ranks:
        for form in options.form or ("run", "capture"):
            source = options.folder / f"{form}-{ranks}"
            if not source.exists():
                # In another process, since a child's peak memory starts from its parent's.
                with ProcessPoolExecutor(1) as pool:
                    pool.submit(write_source, form, ranks, source).result()
            figures = time_diagnose(source, deepseek_v3(ranks).faults[0].ranks[0])
            print(json.dumps({"form": form, "ranks": ranks} | figures), flush=True)


if __name__ == "__main__":
    main()
