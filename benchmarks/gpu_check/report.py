"""Runs the pieces, and writes the report as they finish."""

import json
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

from benchmarks.gpu_check import loop, packages
from benchmarks.gpu_check.pieces import SCORES, Piece, all_pieces
from benchmarks.gpu_check.runner import Row, Runner, rows_of

LIMIT_S = 570  # A borrowed GPU often gives a command ten minutes.
DRY_RUN_SLOWER = 10
LEAST_SHARE = 0.5  # A piece is begun only if this much of its limit is left.


def write(scratch: Path, out: Path, dry_run: bool, only_score: bool, only: list[str]) -> int:
    """Returns the exit status."""
    start, gpus, title = time.monotonic(), 0, "Scores of the captures kept by a GPU check"
    if only_score and not (out / loop.MEASURED).is_file():
        print(f"error: {out} has no {loop.MEASURED}. Name the folder of an earlier check with --out.", file=sys.stderr)
        return 2
    if not only_score:
        import torch

        gpus = torch.cuda.device_count()
        if not gpus and not dry_run:
            print("cannot answer: PyTorch sees no GPU. Add --dry-run to go through it on the CPU.", file=sys.stderr)
            return 3
        title = f"GPU check on {gpus} × {torch.cuda.get_device_name()}" if gpus else "DRY RUN: nothing ran on a GPU"
        out.mkdir(parents=True, exist_ok=True)
    pieces = [Piece("scores", SCORES, loop.score, LIMIT_S, is_timed=True)] if only_score else all_pieces(gpus)
    if unknown := [name for name in only if not any(piece.name.startswith(name) for piece in pieces)]:
        print(
            f"error: --only {unknown[0]} is no piece. Use {', '.join(piece.name for piece in pieces)}.", file=sys.stderr
        )
        return 2
    pieces = [piece for piece in pieces if piece.name.startswith(tuple(only) or "")]
    if any(piece.name == "faults" for piece in pieces):
        (out / loop.MEASURED).unlink(missing_ok=True)
    text, passed = f"# {title}\n\n{packages.installed()}.\n", True
    if lacking := packages.missing(() if only_score else packages.TO_ANALYSE + packages.TO_RESUME):
        advice = (
            f"{packages.how_to_get(lacking)} The parts that need them are left out. To score the captures without "
            "them, bring the report's folder to another machine, and run this there with `--score`."
        )
        print(f"note: {advice}", file=sys.stderr)
        text += f"\n{advice}\n"
    path, left_out = out / ("scores.md" if only_score else "report.md"), list[str]()
    finished = _run(pieces, Runner(scratch, out, gpus), start + LIMIT_S if gpus else float("inf"), left_out)
    if only and path.is_file():  # It goes on from an earlier check.
        text = f"{path.read_text()}\n{text}"
    sections: dict[str, list[Row]] = {}
    tables = ""
    for piece, rows in finished:
        failed = sum(row["passed"] is False for row in rows)
        passed = passed and bool(rows) and not failed
        print(f"{time.monotonic() - start:4.0f} s  {piece.name}: {failed} of {len(rows)} failed", file=sys.stderr)
        sections.setdefault(piece.heading, []).extend(rows)
        tables = "".join(f"\n## {heading}\n\n{_table(rows)}\n" for heading, rows in sections.items())
        path.write_text(f"{text}{tables}\nUNFINISHED\n")
    text += tables
    verdict, status = ("FAIL", 1) if not passed else ("UNFINISHED", 3) if left_out else ("PASS", 0)
    if left_out:
        verdict += f" (time ran out: go on with --only {' '.join(left_out)})"
    if not (json.loads((out / loop.MEASURED).read_text())["on_gpu"] if only_score else gpus):
        verdict += " (dry run)"
    elif lacking:
        verdict += f" (without the parts that need {', '.join(lacking)})"
    path.write_text(f"{text}\n{verdict}, after {time.monotonic() - start:.0f} s\n")
    print(f"{path}\n{verdict}")
    return status


def _run(
    pieces: list[Piece], runner: Runner, deadline: float, left_out: list[str]
) -> Iterator[tuple[Piece, list[Row]]]:
    """Each piece with its rows. Those that there is no time to begin are added to `left_out`."""
    cores = len(os.sched_getaffinity(0))

    def rows(piece: Piece, threads: int) -> list[Row] | None:
        now, limit_s = time.monotonic(), piece.limit_s * (1 if runner.gpus else DRY_RUN_SLOWER)
        if deadline - now < LEAST_SHARE * limit_s:
            return None
        own = replace(runner, piece=piece.name, deadline=min(now + limit_s, deadline), threads=threads)
        own.log.unlink(missing_ok=True)
        return rows_of(partial(piece.run, own), **({} if piece.is_timed else {"piece": piece.name}))

    for is_timed, neighbours in groupby(pieces, key=lambda piece: piece.is_timed):
        group, at_once = list(neighbours), cores if runner.gpus and not is_timed else 1
        with ThreadPoolExecutor(at_once) as pool:
            for piece, found in zip(group, pool.map(partial(rows, threads=cores // at_once), group), strict=True):
                if found is None:
                    left_out.append(piece.name)
                else:
                    yield piece, found


def _table(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    verdicts = {True: "yes", False: "**NO**", None: "not judged"}
    cells = [[verdicts[row[name]] if name == "passed" else row.get(name, "") for name in columns] for row in rows]
    lines = [columns, ["---"] * len(columns), *cells]
    return "\n".join("| " + " | ".join(map(_cell, line)) + " |" for line in lines)


def _cell(value: object) -> str:
    return " ".join(str(value).replace("|", "/").split())
