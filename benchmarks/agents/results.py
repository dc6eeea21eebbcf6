"""The table of results: for each agent, framework and task, the median of its runs."""

from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow as pa

from benchmarks.agents.trial import read_stored
from moescope.analysis.report import Report
from moescope.planning.errors import CannotAnswer

FIGURES = ("duration_s", "gpu_s", "turns", "shell_calls", "context_tokens", "output_tokens")
SCRIPTED = "scripted, not an agent"


def tabulate(folders: list[Path]) -> Report:
    groups: dict[tuple[str, str, bool, str], list[dict[str, Any]]] = defaultdict(list)
    for file in sorted({file for folder in folders for file in folder.rglob("result.json")}):
        result = read_stored(file)
        agent = SCRIPTED if result["scripted"] else result["agent"]
        groups[agent, result["framework"], result["skills"], result["task"]].append(result)
    if not groups:
        raise CannotAnswer(
            f"there is no result.json under {', '.join(map(str, folders))}. `run` or `check` writes one."
        )
    rows = [dict(zip(("agent", "framework", "skills", "task"), key, strict=True)) | _row(groups[key]) for key in groups]
    notes = ["A figure is the median of the runs, failed ones included, and null if a run does not give it."]
    if any(row["runs"] < 3 for row in rows):
        notes.append("Some rows have fewer than three runs.")
    if any(row["agent"] == SCRIPTED for row in rows):
        notes.append("Scripted rows test the suite. Their figures are made up, and say nothing of any agent.")
    return Report(pa.Table.from_pylist(rows), tuple(notes))


def _row(runs: list[dict[str, Any]]) -> dict[str, Any]:
    outcomes = [run["success"] for run in runs]
    most = next((outcome for outcome in (True, False) if 2 * outcomes.count(outcome) > len(runs)), None)
    graders = {check["by"] for run in runs for check in run["checks"]}
    row = {"runs": len(runs), "passed": outcomes.count(True), "success": most}
    row["graded_by"] = ", ".join(by for by in ("program", "model-labelled", "ungraded") if by in graders)
    for figure in FIGURES:
        values = [run.get(figure) for run in runs]  # Older records lack `shell_calls`.
        row[figure] = None if None in values else float(median(values))
    return row
