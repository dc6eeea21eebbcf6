"""Whole-process time of `kernels`, `ranges` and `breakdown`, beside nsys and Holistic Trace Analysis.

    python -m benchmarks.timeline FOLDER --hta-python PYTHON    beside the peers
    python -m benchmarks.timeline FOLDER --scale 10             ours alone, on inputs ten times as long

`first` has an empty cache, and `next` is another question on the tables that the first converted.
The inputs are tiled from the public captures into FOLDER once. HTA pins its own pandas, so give the Python of an
environment that has `pip install HolisticTraceAnalysis`. nsys must be on PATH.
"""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.processes import Usage, measure

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("MOESCOPE_SHARED", ROOT.parent / "shared"))
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
print(TraceAnalysis(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False))
"""
TARGETS = {"kernels": 3, "ranges": 10, "breakdown": 15}  # How many times as fast as the peer the first answer is.
# Asked next, on the converted tables. Other options make each a new question, for which no answer is stored.
NEXT_OPTIONS = {"kernels": ["--top", "21"], "ranges": ["--top", "21"], "breakdown": ["--by", "step"]}


def enlarged(capture: str, target: Path, width: int, repeats: int) -> Path:
    if not target.exists():
        tool = [sys.executable, SHARED / "tools/enlarge.py", SHARED / "traces" / capture]
        subprocess.run([*tool, target, str(width), str(repeats)], check=True)
    return target


def peer_seconds(question: str, source: Path, hta_python: str, scratch: Path) -> float:
    if question == "breakdown":
        return measure([hta_python, "-c", HTA, str(source)]).seconds
    copy = shutil.copy(source, scratch)  # nsys may write into what it reads.
    report = {"kernels": "cuda_gpu_kern_sum", "ranges": "nvtx_kern_sum"}[question]
    return measure(["nsys", "stats", "-r", report, "-f", "csv", str(copy)]).seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--hta-python", help="without it, the peers are not run")
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3, help="times are the median of so many")
    parser.add_argument("--only", choices=TARGETS, action="append")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for package in ("analysis", "cli", "instrumentation", "planning"):  # As pip does for the peer, and for a wheel.
        compileall.compile_dir(ROOT / package, quiet=1)
    for question in args.only or TARGETS:
        if question == "breakdown":
            capture, name, width, repeats = "kineto/h800_deepseek_dualpipe.json.gz", "ranks", 8, 16
        else:
            capture, name, width, repeats = "nsight/h100_2gpu.sqlite", "kernels.sqlite", 4, 75
        source = enlarged(capture, args.folder / f"x{args.scale}-{name}", width, repeats * args.scale)
        command = [sys.executable, "-m", "moescope.cli", question, str(source), "--format", "csv"]
        peers, rounds = [], []
        for _ in range(args.rounds):
            with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
                peers += [peer_seconds(question, source, args.hta_python, Path(scratch))] if args.hta_python else []
                commands = (command, command + NEXT_OPTIONS[question])
                rounds.append([measure(asked, MOESCOPE_CACHE=f"{scratch}/cache") for asked in commands])
        for turn, usages in zip(("first", "next"), zip(*rounds, strict=True), strict=True):
            ours = Usage(median(usage.seconds for usage in usages), max(usage.peak_mb for usage in usages))
            beside = f"  peer {median(peers):6.1f} s  {median(peers) / ours.seconds:5.1f}×" if peers else ""
            target = f" (target {TARGETS[question]}×)" if peers and turn == "first" else ""
            print(f"{question:9} {turn:5} {ours}{beside}{target}", flush=True)


if __name__ == "__main__":
    main()
