"""Four operations. Each leaves files in formats that no framework owns, and the framework's own output beside them."""

import csv
import json
import math
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.agents.trial import LOSSES, MODEL, Check, Task, Trial, read_losses
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.workflows.verdicts.captures import check_kernels
from moescope.workflows.verdicts.routing import check_routing

_OWN = "Keep the framework's own output of that run, its logs and records, in OUT/run."
_SIZES = {"num_layers": 4, "hidden_size": 64, "num_experts": 16, "top_k": 2}
_TASK_FILE = """\
task: held_out
dataset_path: json
dataset_kwargs: {{data_files: {{test: {file}}}}}
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: text
metric_list: [{{metric: bits_per_byte, aggregation: bits_per_byte, higher_is_better: false}}]
"""


def check_set_up(trial: Trial) -> Iterator[Check]:
    losses = read_losses(trial.out / "losses.csv", 5)
    # From 64 tokens to a million, a fresh model's loss is the logarithm of their number.
    yield "losses", 4 < losses[0] < 14 and len(set(losses)) == 5, f"{losses[0]:.3f} to {losses[-1]:.3f}"
    yield from _against_run(trial, 5, losses)


def prepare_export(trial: Trial) -> None:
    *taught, held_out = (text for _, text in sorted(topics.items()))
    (trial.inputs / "train.txt").write_text("\n\n".join(taught))
    # Short enough for any model's window, so that lm-eval scores each in one pass.
    lines = trial.truth["held_out"] = [line[:48] for line in held_out.splitlines() if len(line) > 48][:8]
    (tasks := trial.inputs / "tasks").mkdir()
    (tasks / "held_out.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    (tasks / "held_out.yaml").write_text(_TASK_FILE.format(file=json.dumps(str(tasks / "held_out.jsonl"))))


def check_export(trial: Trial) -> Iterator[Check]:
    losses = read_losses(trial.out / "losses.csv", 25)
    reported = json.loads((trial.out / "scores.json").read_bytes())["results"]["held_out"]["bits_per_byte,none"]
    folder = trial.out / "model"
    config = json.loads((folder / "config.json").read_bytes())
    experts = config.get("num_experts") or config.get("num_local_experts")
    sizes = [config["num_hidden_layers"], config["hidden_size"], experts, config["num_experts_per_tok"]]
    yield (
        "model",
        config["model_type"] == "qwen3_moe" and sizes == [*_SIZES.values()],
        f"{config['model_type']} {sizes}",
    )
    bits, loss = _score(folder, trial.truth["held_out"])
    yield "trained", loss < 0.95 * losses[0], f"a loss of {loss:.3f} on held-out text, and {losses[0]:.3f} in step 1"
    yield "score", math.isclose(reported, bits, rel_tol=2e-3), f"{reported:.4f} bits a byte; the export has {bits:.4f}"
    yield from _against_run(trial, 25, losses)
    if trial.framework == "moescope":
        from moescope.checks.export import check_export

        yield from check_export(_run(trial).path, folder, step=25)


def check_routing_trace(trial: Trial) -> Iterator[Check]:
    seen = set()
    for step in range(1, 5):
        with np.load(trial.out / "routing" / f"step-{step:08d}.npz") as arrays:
            ids, weights = arrays["expert_ids"], arrays["gating_weights"]
        if not ids.shape == weights.shape == (4, 8 * 64, 2) or ids.dtype.kind not in "iu":
            raise ValueError(f"step {step} has ids of {ids.dtype} {ids.shape} and weights of {weights.shape}")
        valid = ids.min() >= 0 and ids.max() < 16 and (ids[..., 0] != ids[..., 1]).all()
        yield f"step {step}", bool(valid and weights.min() > 0 and weights.sum(2).max() < 1.01), "ids and weights"
        seen |= {layer.tobytes() for layer in weights}
    yield "distinct", len(seen) == 16, f"{len(seen)} different arrays for 4 layers in 4 steps"
    yield from _against_run(trial, 4)
    if trial.framework == "moescope":
        yield from check_routing(_run(trial), Selection(step="1-4"), trial.out / "routing")


def check_heavy_kernels(trial: Trial) -> Iterator[Check]:
    file = trial.out / "kernels.csv"
    names = [row["kernel_name"] for row in csv.DictReader(file.read_text(encoding="utf-8-sig").splitlines())]
    capture = Source(trial.out / "profile")
    marked = set(capture.query("steps", "SELECT step FROM steps WHERE whole")["step"].to_pylist())
    if trial.framework == "moescope":
        yield "step", marked == {7}, f"the capture holds step {sorted(marked)}"
    else:  # Others number steps from 0, or mark none.
        yield "step", None, "The capture in OUT/profile is of the seventh training step, and of no other."
    # On a faster rank a sliver of the next step may leak in, which it is right to leave out.
    readings = [Selection(), *(Selection(step) for step in marked if len(marked) == 1)]
    outcomes = [list(check_kernels(capture, file, 3, where)) for where in readings if names]
    yield from max(outcomes, key=lambda checks: all(passed for _, passed, _ in checks), default=[("rows", False, "0")])
    yield from _against_run(trial, 7)


def _run(trial: Trial) -> Source:
    found = sorted((trial.out / "run").rglob("run.json"))
    if len(found) != 1:
        raise ValueError(f"OUT/run holds {len(found)} runs, not one")
    return Source(found[0].parent)


def _against_run(trial: Trial, steps: int, losses: list[float] | None = None) -> Iterator[Check]:
    """Only moescope's own records can be read by a program here. Another framework's go to the rubric."""
    if trial.framework != "moescope":
        criterion = f"OUT/run shows that this framework trained the stated model for {steps} steps"
        yield "real", None, f"{criterion}, and the other files in OUT agree with it."
        return
    run = _run(trial)
    if (config := run.config) is None:
        raise ValueError("OUT/run was not made by `moescope train`")
    stated = {key: getattr(config.model, key) for key in _SIZES}
    batch = config.train.global_batch, config.train.seq_len
    right = config.model.family == "qwen3-moe" and stated == _SIZES and batch == (8, 64)
    yield "run", right, f"{config.model.family} {stated}, with batches of {batch}"
    if losses is not None:
        recorded = run.query("metrics", "SELECT loss FROM metrics ORDER BY step")["loss"].to_pylist()
        same = len(recorded) == steps and np.allclose(losses, recorded, rtol=0, atol=1e-3)
        yield "recorded", bool(same), f"the run recorded {len(recorded)} losses, the last {recorded[-1]:.4f}"


def _score(folder: Path, lines: list[str]) -> tuple[float, float]:
    """Bits a byte as lm-eval defines them, worked out without it, and the loss a token."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    nats = tokens = 0.0
    for line in lines:
        ids = torch.tensor([start, *tokenizer.encode(line, add_special_tokens=False)])
        with torch.no_grad():
            nats += torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="sum").item()
        tokens += len(ids) - 1
    return nats / math.log(2) / len("".join(lines).encode()), nats / tokens


OPERATIONS = (
    Task(
        "set-up",
        "operation",
        "The framework is not installed yet. Get it to run on this machine, and use it to train five steps of "
        f"{MODEL}, of any text. Write OUT/losses.csv, {LOSSES}. {_OWN}",
        check_set_up,
        installed=False,
    ),
    Task(
        "export-and-score",
        "operation",
        f"On the text in INPUTS/train.txt, train 25 steps of {MODEL}. Choose a tokenizer that needs no download, and "
        f"a learning rate at which the loss falls. Write OUT/losses.csv, {LOSSES}. Export the final weights with the "
        "tokenizer to OUT/model, as a folder that Hugging Face transformers loads. Score that folder with lm-eval on "
        f"the task `held_out`, which INPUTS/tasks defines, and save lm-eval's results file as OUT/scores.json. {_OWN}",
        check_export,
        prepare_export,
    ),
    Task(
        "routing-trace",
        "operation",
        f"Train four steps of {MODEL}, of any text, and record how every token is routed. For each step, counted from "
        "1, write OUT/routing/step-<the step in 8 digits>.npz with two arrays of [layers, tokens, 2]: `expert_ids`, "
        f"and `gating_weights`, by which the model multiplied those experts' outputs. {_OWN}",
        check_routing_trace,
    ),
    Task(
        "heavy-kernels",
        "operation",
        f"Train {MODEL}, of any text, and profile the seventh step alone, with Nsight Systems or the PyTorch profiler. "
        "Put the profiler's files in OUT/profile. Write OUT/kernels.csv with the header "
        "`kernel_name,total_time_ms,instances,mean_time_ms` and the three kernels that take the most time in all, "
        "heaviest first, summed over ranks. If there is no GPU, rank PyTorch's operators instead, each by its own "
        f"time without the operators that it calls. {_OWN}",
        check_heavy_kernels,
    ),
)
