"""The routing of generated sequences: joined from their passes, and held against the passes that train on them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from moescope.instrumentation.background.shares import Weighted
from moescope.instrumentation.background.tokens import (
    DIGEST,
    POSITION,
    SAMPLE,
    TOKEN_ID,
    LayerRows,
    Tokens,
    sequence_columns,
)
from moescope.instrumentation.routing import TokenCall


class RolloutPass(NamedTuple):
    """One forward pass of `generate`, for the sequences that are followed."""

    cached: Any  # How many tokens came before these.
    token_ids: Any  # [sequences, length]
    real: Any
    layers: tuple[int, ...]
    expert_ids: Any  # [layers × sequences × length, k]
    weights: Any
    margins: Any


class Rollout(NamedTuple):
    first_sample: int  # How many sequences the rank has numbered before these.
    end_tokens: tuple[int, ...]
    passes: list[RolloutPass]


class Generated(NamedTuple):
    """One sequence: the tokens that went through the model."""

    sample: int
    token_ids: np.ndarray
    prompt_tokens: int
    layers: tuple[int, ...]
    expert_ids: np.ndarray  # [layers, tokens, k]
    weights: np.ndarray | None
    margins: np.ndarray | None


def generated_sequences(rollout: Rollout) -> list[Generated]:
    """A finished sequence is fed padding until the whole batch is done, so each is cut after its end token."""
    first = rollout.passes[0]
    sequences, prompt_columns = first.token_ids.shape
    starts = [int(one.cached) - int(first.cached) for one in rollout.passes]
    length = starts[-1] + rollout.passes[-1].token_ids.shape[1]

    def joined(name: str, *leading: int) -> np.ndarray | None:
        """As [layers or 1, sequences, length, values]. Where passes cover a token twice, the later counts."""
        whole = None
        for start, one in zip(starts, rollout.passes, strict=True):
            if (values := getattr(one, name)) is None:
                return None
            values = values.reshape(*leading, sequences, one.token_ids.shape[1], -1)[:, :, : max(length - start, 0)]
            whole = np.zeros((*values.shape[:2], length, values.shape[3]), values.dtype) if whole is None else whole
            whole[:, :, start : start + values.shape[2]] = values
        return whole

    token_ids, expert_ids = joined("token_ids", 1), joined("expert_ids", len(first.layers))
    weights, margins = joined("weights", len(first.layers)), joined("margins", len(first.layers))
    assert token_ids is not None and expert_ids is not None
    found = []
    for row, ids in enumerate(token_ids[0, :, :, 0]):
        prompt = np.arange(prompt_columns) if first.real is None else np.flatnonzero(first.real[row])
        ends = np.flatnonzero(np.isin(ids[prompt_columns:], rollout.end_tokens))
        kept = np.r_[prompt, prompt_columns : prompt_columns + ends[0] + 1 if len(ends) else length]
        own_weights = None if weights is None else weights[:, row, kept]
        own_margins = None if margins is None else margins[:, row, kept, 0]
        routing = (first.layers, expert_ids[:, row, kept], own_weights, own_margins)
        found.append(Generated(rollout.first_sample + row, ids[kept].astype(np.int64), len(prompt), *routing))
    return found


def layer_rows(sequence: Generated, sample: int) -> list[LayerRows]:
    columns = np.full((7, len(sequence.token_ids)), -1, np.int64)
    columns[SAMPLE], columns[POSITION], columns[TOKEN_ID] = sample, np.arange(columns.shape[1]), sequence.token_ids
    columns[DIGEST:] = sequence_columns(sequence.token_ids, sequence.prompt_tokens)
    return [
        LayerRows(
            layer, 0, columns, sequence.expert_ids[index],
            None if sequence.weights is None else sequence.weights[index],
            None if sequence.margins is None else sequence.margins[index],
        )
        for index, layer in enumerate(sequence.layers)
    ]  # fmt: skip


def changed_routing(
    generated: Sequence[Generated], calls: Sequence[TokenCall], batches: Sequence[Tokens]
) -> dict[str, list[Weighted]]:
    """For `metrics`: the share of tokens whose set of experts differs in any layer, in responses and in prompts."""
    by_text = {sequence.token_ids.tobytes(): sequence for sequence in generated}
    ids_by_layer: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
    for call in calls:
        ids_by_layer[call.batch][call.layer] = call.expert_ids
    means: dict[str, list[Weighted]] = defaultdict(list)
    for index, batch in enumerate(batches):
        for tokens in batch.sequences:
            text = batch.columns[TOKEN_ID, tokens]
            # The last token that was generated went through the model only if other sequences went on.
            match = by_text.get(text.tobytes()) or by_text.get(text[:-1].tobytes())
            if match is None or set(match.layers) - ids_by_layer[index].keys():
                continue
            trained = np.stack([ids_by_layer[index][layer][tokens[: len(match.token_ids)]] for layer in match.layers])
            differs = (np.sort(trained, 2) != np.sort(match.expert_ids, 2)).any((0, 2))
            prompt, response = differs[: match.prompt_tokens], differs[match.prompt_tokens :]
            for name, part in (("rollout_prompt_changed_pct", prompt), ("rollout_changed_pct", response)):
                means[name] += [(100 * float(part.mean()), len(part))] if len(part) else []
    return {name: values for name, values in means.items() if values}
