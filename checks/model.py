"""What any architecture must satisfy to be trained here, whatever its paper says."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow.dataset
import torch
import torch.nn.functional as F
from torch import Tensor

from moescope.checks import counts as check_counts
from moescope.planning.config import Config, load_config
from moescope.planning.counts import parameters
from moescope.planning.errors import InputError
from moescope.planning.memory import estimate
from moescope.trainer.models.build import load_model
from moescope.trainer.models.initial import InitialWeights
from moescope.trainer.models.layer import Context, Layer, Model

MAX_PARAMETERS = 10**8
MESH_STEPS = 3
TOLERANCE = 1e-4
PEAK_TOLERANCE = 0.1


class Check(NamedTuple):
    check: str
    passed: bool
    detail: str


Outcome = tuple[bool, str]


def check_model(source: str, overrides: Sequence[str] = ()) -> Iterator[Check]:
    """The quick checks, and if they pass, real runs in one process and on each axis."""
    overrides = [*overrides, "train.precision=fp32", "train.device=cpu", "train.compile=false"]
    overrides += [f"parallel.{axis}=1" for axis in ("pp", "dp", "cp", "ep")]
    config = load_config(source, overrides)
    if (size := parameters(config.model)) > MAX_PARAMETERS:
        raise InputError(f"{source} has {size:,} parameters, too many to check on one device. Use a tiny preset.")
    passed = True
    for check in check_statically(config):
        passed &= check.passed
        yield check
    if passed:
        with tempfile.TemporaryDirectory(prefix="moescope-") as scratch:
            yield from _check_runs(source, overrides, Path(scratch))


def check_statically(config: Config) -> Iterator[Check]:
    model = load_model(config.model, InitialWeights(config.model, config.train.seed))
    shape, generator = (2, config.train.seq_len), torch.Generator().manual_seed(0)
    tokens, others = (torch.randint(config.model.vocab_size, shape, generator=generator) for _ in range(2))
    yield _attempt("counts", partial(check_counts.shapes, model))
    yield _attempt("flops", partial(check_counts.flops, model, _layer_inputs(model, tokens)))
    yield _attempt("saved", partial(check_counts.saved_bytes, model, _layer_inputs(model, tokens)))
    yield _attempt("gradients", partial(_gradients, model, tokens, others))
    yield _attempt("causal", partial(_causal, model, tokens, others))
    yield _attempt("documents", partial(_documents, model, tokens, others))
    yield _attempt("routing", partial(_routing, model, tokens))
    yield _attempt("compiles", partial(_compiles, model, tokens))


def _attempt(name: str, check: Callable[[], Outcome]) -> Check:
    try:
        return Check(name, *check())
    except Exception as error:  # The model is new code, and however it breaks is this check's answer.
        return Check(name, False, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")


def _gradients(model: Model, tokens: Tensor, targets: Tensor) -> Outcome:
    F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten()).backward()
    for name, parameter in model.named_parameters():
        if parameter.grad is None or not parameter.grad.any() or not parameter.grad.isfinite().all():
            return False, f"{name} gets no gradient, or one that is not finite"
    return True, "every parameter gets one"


@torch.no_grad()
def _causal(model: Model, tokens: Tensor, others: Tensor) -> Outcome:
    before, length = model(tokens)[0], tokens.shape[1]
    for cut in sorted({max(length * sevenths // 7, 1) for sevenths in range(7)}):
        changed = others.clone()
        changed[0, :cut] = tokens[0, :cut]
        if not _close(model(changed)[0, :cut], before[:cut]):
            return False, f"the first {cut} tokens' logits depend on later tokens or on another sequence"
    return True, "no token sees a later one, or another sequence"


@torch.no_grad()
def _documents(model: Model, tokens: Tensor, others: Tensor) -> Outcome:
    second = torch.arange(tokens.shape[1]).expand_as(tokens) > tokens.shape[1] // 5
    before, after = (model(ids, second.int())[second] for ids in (tokens, tokens.where(second, others)))
    return _close(after, before), "with data.mask_documents, a document's logits must not depend on the one before"


@torch.no_grad()
def _routing(model: Model, tokens: Tensor) -> Outcome:
    arch, taken = model.arch, []
    for index, (layer, hidden, context) in enumerate(_layer_inputs(model, tokens)):
        if (routing := layer.attention(hidden, context).routing) is None:
            continue
        ids = routing.expert_ids.sort().values
        faults = {
            "expert_ids is not [tokens, slots]": ids.shape != (tokens.numel(), arch.slots),
            "logits is not [tokens, choices]": routing.logits.shape != (tokens.numel(), arch.choices),
            "an id is out of range": ids.min() < -1 or ids.max() >= arch.num_experts,
            "a token takes an expert twice": ((ids.diff() == 0) & (ids[:, 1:] >= 0)).any(),
            "an empty slot has a weight": routing.weights[routing.expert_ids < 0].any(),
            "a slot is empty, though experts_per_token equals slots": arch.fills_all_slots and ids.min() < 0,
        }
        if found := [fault for fault, holds in faults.items() if holds]:
            return False, f"layer {index}: {found[0]}"
        taken.append((ids >= 0).sum().item() / len(ids))
    return True, f"{sum(taken) / max(len(taken), 1):.2f} experts per token"


def _compiles(model: Model, tokens: Tensor) -> Outcome:
    last_of_kind = {type(inputs[0].block): inputs for inputs in _layer_inputs(model, tokens)}
    for layer, hidden, context in last_of_kind.values():
        torch.compiler.reset()
        compiled = torch.compile(layer.attention, fullgraph=True, backend="aot_eager")(hidden, context)
        if not _close(compiled.residual, layer.attention(hidden, context).residual):
            return False, f"{type(layer.block).__name__} gives other values when it is compiled"
    return True, "the attention stage is one graph"


def _layer_inputs(model: Model, tokens: Tensor) -> Iterator[tuple[Layer, Tensor, Context]]:
    context, hidden = Context(model.rotary(torch.arange(tokens.shape[1]))), model.embed(tokens)
    for layer in model.layers.values():
        assert isinstance(layer, Layer)
        yield layer, hidden.detach().requires_grad_(), context
        hidden = layer(hidden, context)


def _close(ours: Tensor, reference: Tensor) -> bool:
    return bool((ours - reference).abs().max() <= TOLERANCE * reference.abs().max())


def _check_runs(source: str, overrides: list[str], scratch: Path) -> Iterator[Check]:
    def train(name: str, *more: str) -> Tensor:
        """Train in a subprocess. Returns [steps, (loss, aux_loss, grad_norm)]."""
        command = [sys.executable, "-m", "moescope.cli", "train", source, f"--out={scratch / name}"]
        command += [f"--set={override}" for override in (*overrides, "record.memory_step=0")]
        done = subprocess.run([*command, *more], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr[max(done.stderr.find("error: "), 0) :])
        metrics = pyarrow.dataset.dataset(scratch / name / "metrics").to_table().sort_by("step")
        return torch.tensor([metrics[column].to_pylist() for column in ("loss", "aux_loss", "grad_norm")]).T

    def learns() -> Outcome:
        alone.extend(train("alone", f"--set=record.memory_step={min(config.train.steps, 2)}"))
        first, last = alone[0][0].item(), alone[-1][0].item()
        return last < 0.8 * first, f"loss {first:.3f} to {last:.3f} in {len(alone)} steps"

    def peak_is_estimated() -> Outcome:
        peaks = pyarrow.dataset.dataset(scratch / "alone" / "memory").to_table()["peak_bytes"]
        (rank,) = estimate(config)
        error = rank.peak / max(peaks.to_pylist()) - 1
        return abs(error) <= PEAK_TOLERANCE, f"the estimated peak is {error:+.1%} from the measured one"

    def trains_alike(axis: str) -> Outcome:
        try:
            load_config(source, [*overrides, f"parallel.{axis}=2"])
        except InputError as error:
            # A batch or a length that the axis does not divide says nothing of the model.
            return f"parallel.{axis} = 2" in str(error) and "train." not in str(error), f"refused: {error}"
        reference = torch.stack(alone[:MESH_STEPS])
        metrics = train(axis, f"--set=parallel.{axis}=2", f"--until={len(reference)}")
        gap = ((metrics - reference).abs() / reference.abs().clamp(min=1e-12)).max().item()
        return gap <= TOLERANCE, f"losses and gradient norm within {gap:.0e} of one process"

    config = load_config(source, overrides)
    alone: list[Tensor] = []
    yield _attempt("learns", learns)
    if alone:
        yield _attempt("memory", peak_is_estimated)
        yield from (_attempt(axis, partial(trains_alike, axis)) for axis in ("pp", "dp", "cp", "ep"))
