"""Run the whole loop through the GPU path, in under ten minutes on one GPU, and write one report.

It runs from a checkout and installs nothing. If a package is missing, it says how to install it or carry it along.
"""

import argparse
import sys
import tempfile
import zipfile
from pathlib import Path

from benchmarks.gpu_check.packages import TO_ANALYSE, TO_PRINT, TO_TRAIN, how_to_get, missing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("gpu-check"), metavar="DIR", help="for the report and captures"
    )
    parser.add_argument("--dry-run", action="store_true", help="with no GPU: on the CPU and the tests' stand-in device")
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="use these .whl files, without installing them")
    parser.add_argument(
        "--score", action="store_true", help="only score the captures that an earlier check left in --out"
    )
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="PIECE", help="only the pieces whose names begin so, such as layer"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "moescope").symlink_to(Path(__file__).resolve().parents[2])
        for wheel in options.wheels.glob("*.whl") if options.wheels else ():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch)
        sys.path.insert(0, scratch)
        if needed := missing(TO_PRINT + TO_ANALYSE if options.score else TO_TRAIN):
            parser.exit(3, f"cannot answer: {how_to_get(needed)}\n")
        from benchmarks.gpu_check import report

        sys.exit(report.write(Path(scratch), options.out.resolve(), options.dry_run, options.score, options.only))


if __name__ == "__main__":
    main()
