"""The verdict on the output of `optimize`, recomputed from the trial runs."""

import json
from collections.abc import Iterator
from pathlib import Path

from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.diff import diff
from moescope.analysis.training.validate import validate
from moescope.planning.config import from_dict, to_dict
from moescope.planning.config_values import read_toml
from moescope.planning.errors import InputError
from moescope.workflows.verdicts import Check, listed

# A trial is shorter than the real job, and keeps other records.
_TRIAL_ONLY_KEYS = ("train.steps", "train.checkpoint_every", "record.", "log.")


def check_optimization(folder: Path, min_gain_pct: float = 0) -> Iterator[Check]:
    """best.toml is the best trial's config, and that trial trains as the baseline did and is faster by this much."""
    try:
        report = json.loads((folder / "report.json").read_bytes())
        paths = [folder / report[key] for key in ("baseline", "best")]
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{folder}/report.json cannot be read: {error}. Name the --out of `optimize`.") from None
    baseline, best = map(Source, paths)
    tried = best.config
    # It lists every key that its release had, as a run's config does. A run has settled what it left at auto.
    written, trained = to_dict(from_dict(read_toml(folder / "best.toml"))), to_dict(tried) if tried else {}
    keys = [
        f"{section}.{key}"
        for section, table in written.items()
        for key, value in table.items()
        if value not in ("auto", trained.get(section, {}).get(key))
    ]
    differing = [key for key in keys if not key.startswith(_TRIAL_ONLY_KEYS)]
    yield "config", not differing, f"settings of best.toml that {best.path} did not train with: {listed(differing)}"
    if paths[0] == paths[1]:
        yield "faster", not min_gain_pct, "nothing helped, so the baseline is the best"
        return
    alike = validate(baseline, best)
    yield "trains alike", bool(alike.passed), alike.notes[0]
    step = diff(baseline, best, by="step", force=True).rows[0]
    found = f"a step took {step['a_ms']:.1f} ms and takes {step['b_ms']:.1f} ms, on {best.device}"
    yield "faster", -step["change_pct"] >= min_gain_pct, found
