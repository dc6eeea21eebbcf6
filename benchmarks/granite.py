"""The whole loop from Granite's released weights (a download of 2.7 GB), on real text of three domains, at ep 2.

    python -m benchmarks.granite FOLDER [--layers N] [--data DOMAIN=PATH]... [--set KEY=VALUE]... [--only PART...]

Each part is a few of the user's own commands, which are printed with their answers. All runs stay in FOLDER.

    before    tokenize; train, and capture the last step; diagnose; fit a placement, and predict its gain
    after     train and capture again, with the placement
    compare   validate and diff
    domains   the whole model's routing on the same text, and a placement's gain on a domain that it has not seen
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.placement import on_routing

MODEL, PRESET = "ibm-granite/granite-3.1-1b-a400m-instruct", "granite-3.1-1b-a400m"
PARTS = ("before", "after", "compare", "domains")
STEPS, SEQ_LEN, SCORED_SEQUENCES = 12, 256, 48
SETTINGS = (
    "parallel.ep=2", "train.precision=fp32", f"train.seq_len={SEQ_LEN}", "train.global_batch=4",
    "optimizer.warmup_steps=2", "record.token_ids=true",
)  # fmt: skip
LICENCES = Path("/usr/share/common-licenses")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=6, help="how many of the 24 are trained, at about 1.1 GB each")
    parser.add_argument("--data", action="append", help="by default Python's code and manual, and Debian's licences")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    folder = options.folder
    shards, before, after, placement = (folder / name for name in ("shards", "before", "after", "placement.json"))
    if not shards.exists():
        moescope("tokenize", *(options.data or local_text(folder / "text")), "--tokenizer", MODEL, "--out", shards)

    settings = [*SETTINGS, f"model.num_layers={options.layers}", f"data.path={shards}", *options.set]
    if "before" in options.only:
        train(before, settings)
        moescope("diagnose", before)
        moescope("placement", before, "--ep", 2, "--to", placement)
        moescope("whatif", before, "--set", f"parallel.placement={placement}")
    if "after" in options.only:
        train(after, [*settings, f"parallel.placement={placement}"])
    if "compare" in options.only:
        moescope("batches", before)
        moescope("batches", after)
        moescope("validate", before, after)
        moescope("diff", before, after)
    if "domains" in options.only:
        sample = ("--seq-len", SEQ_LEN, "--max-sequences", SCORED_SEQUENCES)
        moescope("evaluate", MODEL, "--data", shards, *sample, "--record", folder / "released")
        moescope("experts", folder / "released")
        for ep in (2, 8):
            on_routing(folder / "released" / "routing", ep, spares=[0, 1], judged=False)


def local_text(folder: Path) -> list[str]:
    """Three domains that need no download, each of about 250 kB."""
    if not LICENCES.is_dir():
        raise SystemExit(f"error: this system has no {LICENCES}. Name your own text with --data DOMAIN=PATH.")
    for domain in ("code", "prose", "legal"):
        (folder / domain).mkdir(parents=True, exist_ok=True)
    for module in ("argparse", "ast", "csv", "dataclasses", "queue", "textwrap"):
        shutil.copy(Path(sysconfig.get_path("stdlib"), f"{module}.py"), folder / "code")
    for name in sorted(topics)[::2]:
        (folder / "prose" / f"{name}.txt").write_text(topics[name])
    for licence in LICENCES.iterdir():
        if not licence.is_symlink():
            shutil.copy(licence, folder / "legal")
    return [f"{domain.name}={domain}" for domain in sorted(folder.iterdir())]


def train(run: Path, settings: list[str]) -> None:
    options = [word for setting in settings for word in ("--set", setting)]
    moescope("profile", PRESET, "--init", MODEL, "--step", STEPS, "--with", "torch", *options, "--out", run)


def moescope(*words: object) -> None:
    print(f"\n$ moescope {shlex.join(map(str, words))}", flush=True)
    if status := subprocess.run([sys.executable, "-m", "moescope.cli", *map(str, words)]).returncode:
        raise SystemExit(status)


if __name__ == "__main__":
    main()
