"""The pieces of the check that need more than the command line. Each prints its result as one line of JSON."""

import argparse
import json
from pathlib import Path

from benchmarks.gpu_check.faults import train_with_faults
from benchmarks.layer import train_through_exchange
from moescope.trainer.job import plan_job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stand-in", action="store_true", help="on the tests' stand-in for a GPU")
    parser.add_argument("probe", choices=["exchange", "faults"])
    parser.add_argument("run", type=Path, nargs="?")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    if options.stand_in:
        from tests.standin import values

        values.install()
    result: object
    if options.probe == "exchange":
        result = train_through_exchange(plan_job("tiny-qwen3", options.settings, options.run))
    else:
        result = train_with_faults(options.run, options.settings, dry_run=options.stand_in)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
