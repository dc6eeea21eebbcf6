"""Whether transformers, which shares no code with the trainer, finds a run's model in its export."""

import importlib.util
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from moescope.planning.errors import InputError
from moescope.planning.hf_config import TOKEN_FIELDS, read_json, read_model
from moescope.trainer.checkpoint import CheckpointWeights
from moescope.trainer.huggingface.base import base_files, find_base
from moescope.trainer.models.build import load_model

TOLERANCE = {"float32": 1e-3, "bfloat16": 5e-2}  # Rounded weights move logits, and may tip a router's choice.
SAMPLE = "An export is right if it gives the run's own logits, for 1 token or for 40."


def check_export(
    run: Path, folder: Path, step: int | None = None, scores: Path | None = None
) -> Iterator[tuple[str, bool, str]]:
    if importlib.util.find_spec("transformers") is None:
        raise InputError("this check loads the export with transformers, which is absent: pip install transformers")
    if not folder.is_dir():  # transformers would take it for a name on the Hub.
        raise InputError(f"{folder} is not a folder. Name the one that `moescope export --to` wrote.")
    import transformers

    weights = CheckpointWeights(run, step)
    transformers.logging.disable_progress_bar()
    try:
        stored = json.loads((folder / "config.json").read_bytes()).get("dtype")
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
        theirs, loading = loaded
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokens = tokenizer(SAMPLE, return_tensors="pt")["input_ids"]
        with torch.no_grad():
            logits = theirs(tokens).logits
    except Exception as error:  # However transformers fails on it, that is this check's answer.
        yield "loads", False, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        return
    odd = sorted({*loading["missing_keys"], *loading["unexpected_keys"]})
    yield "loads", not odd, f"{odd[0]} is missing or unused" if odd else f"as {type(theirs).__name__}, with a tokenizer"
    with torch.no_grad():
        ours = load_model(weights.config.model, weights).eval()(tokens % weights.config.model.vocab_size)
    gap = float((logits - ours).norm() / ours.norm()) if logits.shape == ours.shape else math.inf
    yield "logits", gap <= TOLERANCE.get(stored, 1e-3), f"within {gap:.0e} of those of the run's step {weights.step}"
    if (base := find_base(run)) is not None:
        yield "base", *_keeps_base(base, folder)
    if scores is not None:
        yield "scores", *_scored(scores, folder)


def _keeps_base(base: Path, folder: Path) -> tuple[bool, str]:
    """The export has the files and the special tokens of the folder that the run began from."""
    if not (base / "config.json").is_file():
        return False, f"the run began from {base}, which is gone. Put it back, and export again"
    names = [name for name in base_files(base) if name != Path("config.json")]
    for name in names:
        if not (folder / name).is_file():
            return False, f"{name} of the base is missing"
        if name.suffix != ".md" and (folder / name).read_bytes() != (base / name).read_bytes():
            return False, f"{name} is not the base's"
    before, after = read_model(base).fields, read_json(folder / "config.json")
    for field in TOKEN_FIELDS:
        if before.get(field) != after.get(field):
            return False, f"config.json has {field} = {after.get(field)}, and the base {before.get(field)}"
    return True, f"has the base's special tokens and its other files ({len(names)})"


def _scored(scores: Path, folder: Path) -> tuple[bool, str]:
    """lm-eval's newest results are of this folder, and are numbers."""
    files = sorted([scores] if scores.is_file() else scores.rglob("results*.json"), key=lambda f: f.stat().st_mtime)
    if not files:
        return False, f"{scores} holds no results of lm-eval. Give it --output_path {scores}"
    try:
        results = json.loads(files[-1].read_bytes())
        model, tasks = Path(results["model_name"]), results["results"].items()
        figures = {
            f"{task} {name.partition(',')[0]}": float(value)
            for task, row in tasks
            for name, value in row.items()
            if "," in name and "stderr" not in name
        }
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        return False, f"{files[-1]} is not a results file of lm-eval: {error!r}"
    if model.name != folder.resolve().name:
        return False, f"{files[-1]} scores {model}, not {folder}"
    shown = ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
    return bool(figures) and all(map(math.isfinite, figures.values())), shown or f"{files[-1]} holds no score"
