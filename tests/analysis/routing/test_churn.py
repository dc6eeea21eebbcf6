"""`churn` finds the flips that were planted, however each record lays its sequences out."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from torch.nn.utils.rnn import pad_sequence

from moescope.analysis.routing.churn import churn
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.instrumentation import attach, schema
from moescope.planning.errors import CannotAnswer
from tests.instrumentation.families import build
from tests.routing_files import column, write_run

EXPERTS, TOP_K, MOE_LAYERS, PROMPT = 16, 2, [1, 2, 3], 12


def rollouts(random, prompts=3, answers=3, same_length=False):
    """As in GRPO, several answers to each prompt. Each is its token ids and its [tokens, layers, k] routing."""

    def text(tokens):
        scores = random.random((tokens, len(MOE_LAYERS), EXPERTS)) + np.linspace(0, 0.3, EXPERTS)
        return random.integers(1, 1000, tokens), scores.argsort()[..., -TOP_K:]

    return [
        tuple(map(np.concatenate, zip(prompt, text(20 if same_length else random.integers(12, 30)), strict=True)))
        for prompt in [text(PROMPT) for _ in range(prompts)]
        for _ in range(answers)
    ]


def flipped(random, routing, rate):
    """One expert is replaced, in this share of the tokens' layers."""
    routing, flips = routing.copy(), random.random(routing.shape[:2]) < rate
    for token, layer in np.argwhere(flips):
        routing[token, layer, 0] = random.choice(np.setdiff1d(np.arange(EXPERTS), routing[token, layer]))
    return routing, flips


def rows_of(sequences, identity, layers=MOE_LAYERS, pack=1, random=None, step=1, **more):
    """With `random`, a row starts after some padding, which is not recorded. A packed row is one sample."""
    rows, position = [], 0
    for index, (ids, routing) in enumerate(sequences):
        if index % pack == 0:
            position = int(random.integers(9)) if random else 0
        named = {"digest": schema.sequence_digest(ids), "prefix_digest": schema.sequence_digest(ids[:-1])}
        for token, token_id in enumerate(ids.tolist()):
            known = {"ids": {"token_id": token_id}, "digests": named, "nothing": {}}[identity]
            place = {"step": step, "sample": index // pack, "position": position + token}
            rows += [
                place | known | more | {"layer": layer, "expert_ids": routing[token, slot].tolist()}
                for slot, layer in enumerate(layers)
            ]
        position += len(ids)
    return rows


def as_file(path, rows):
    table = pa.Table.from_pylist(rows, schema.arrow_schema("routing"))
    pq.write_table(table.replace_schema_metadata(schema.routing_metadata(EXPERTS, TOP_K)), path)
    return Source(path)


def as_run(folder, order=None, **tables):
    columns = schema.TABLES["routing"]
    tables = {name: [tuple(row.get(key) for key in columns) for row in rows] for name, rows in tables.items()}
    write_run(folder, EXPERTS, TOP_K, **tables)
    if order is not None:
        schema.write_run(folder, schema.read_run(folder) | {"expert_order": order})
    return Source(folder)


@settings(max_examples=16, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 10_000),
    identities=st.tuples(*[st.sampled_from(["ids", "digests", "nothing"])] * 2),
    pack=st.sampled_from([1, 1, 2, 4]),
    is_short=st.booleans(),
    is_shifted=st.booleans(),
    same_length=st.booleans(),
    rate=st.sampled_from([0, 0.02, 0.2]),
)
def test_planted_flips_are_found_exactly(
    tmp_path_factory, seed, identities, pack, is_short, is_shifted, same_length, rate
):
    random, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("churn")
    sequences = rollouts(random, same_length=same_length)
    engine, planted = [], []
    for ids, routing in sequences:
        routed = len(ids) - is_short
        routing, flips = flipped(random, routing[:routed], rate)
        engine.append((ids[:routed], routing))
        planted.append(flips)
    layers = [0, 1, 2] if is_shifted else MOE_LAYERS
    a = as_file(folder / "engine.parquet", rows_of(engine, identities[0], layers, prompt_tokens=PROMPT))
    shuffled = [sequences[index] for index in random.permutation(len(sequences))]
    pack = 1 if identities[1] == "digests" else pack  # A run's recorder splits a packed row.
    b = as_file(folder / "trainer.parquet", rows_of(shuffled, identities[1], pack=pack, random=random, step=5))

    flips, is_response = np.concatenate(planted), np.concatenate([np.arange(len(f)) >= PROMPT for f in planted])
    report = churn(a, b)
    assert column(report, "layer") == MOE_LAYERS and column(report, "tokens") == [len(flips)] * 3
    assert column(report, "changed_pct") == approx(100 * flips.mean(0))
    assert column(report, "response_changed_pct") == approx(100 * flips[is_response].mean(0))
    expected = [100 * flips[part].any(1).mean() for part in (~is_response, is_response)]
    assert column(churn(b, a, by="part"), "any_layer_pct") == approx(expected)
    assert report.headline.startswith(f"{100 * flips.any(1).mean():.3g}% of" if flips.any() else "None of")


@pytest.mark.parametrize("identity", ["ids", "digests", "nothing"])
def test_another_answer_to_the_same_prompt_is_left_out_and_counted(tmp_path, identity):
    sequences = rollouts(np.random.default_rng(0), prompts=4, answers=2, same_length=True)
    long_prompts = [tuple(np.concatenate([part[:PROMPT]] * 3 + [part[-8:]]) for part in pair) for pair in sequences]
    for name, texts in (("short", sequences), ("long", long_prompts)):
        a = as_file(tmp_path / f"{name}-a.parquet", rows_of([texts[n] for n in (0, 2, 4, 6)], identity))
        b = as_file(tmp_path / f"{name}-b.parquet", rows_of([texts[n] for n in (0, 3, 5, 6)], identity))
        report = churn(a, b)
        assert column(report, "tokens") == [2 * len(texts[0][0])] * 3 and column(report, "changed_pct") == [0] * 3
        assert report.notes[0].count("(2 whole sequences)") == 2


@pytest.mark.parametrize("identity", ["ids", "digests", "nothing"])
def test_records_of_different_text_are_refused(tmp_path, identity):
    a, b = (
        as_file(tmp_path / f"{seed}.parquet", rows_of(rollouts(np.random.default_rng(seed), 9, 1, True), identity))
        for seed in (0, 1)
    )
    with pytest.raises(CannotAnswer, match="share no token for certain"):
        churn(a, b)


def test_a_sample_that_holds_two_sequences_at_the_same_positions_is_refused(tmp_path):
    rows = [row | {"sample": 0} for row in rows_of(rollouts(np.random.default_rng(0)), "ids")]
    source = as_file(tmp_path / "a.parquet", rows)
    with pytest.raises(CannotAnswer, match="position 0 of sample 0 twice"):
        churn(source, source)


@pytest.mark.parametrize(("margin", "cause"), [(0.001, "as rounding gives"), (0.5, "stale weights or a bug")])
def test_a_runs_rollout_is_compared_with_its_training_and_only_first_differences_are_judged(tmp_path, margin, cause):
    sequences = rollouts(np.random.default_rng(0))
    trained = rows_of(sequences, "digests", step=2, margin=1.0)
    for row in trained:
        if row["position"] == 15:  # A flip in layer 2, which then changes layer 3 by a wide margin.
            row["margin"] = margin if row["layer"] == 2 else 1.0
            row["expert_ids"] = [(expert + 1) % EXPERTS if row["layer"] > 1 else expert for expert in row["expert_ids"]]
    generated = rows_of([(ids[:-1], routing) for ids, routing in sequences], "digests", prompt_tokens=PROMPT)
    run = as_run(tmp_path, routing=trained, rollout=generated)
    report, tokens = churn(run), sum(len(ids) - 1 for ids, _ in sequences)
    assert column(report, "first_changed_pct") == approx([0, 900 / tokens, 0]) and cause in report.notes[1]
    assert "0% in prompts" in report.headline and churn(run, run).rows == report.rows
    assert column(churn(run, where=Selection(layer=3)), "changed_pct") == approx([900 / tokens])


def test_a_run_without_a_rollout_needs_a_second_source(tmp_path):
    with pytest.raises(CannotAnswer, match="name a second source"):
        churn(as_run(tmp_path, routing=rows_of(rollouts(np.random.default_rng(0)), "digests")))


def test_runs_of_a_renumbered_model_and_its_original_compare_under_one_numbering(tmp_path):
    random = np.random.default_rng(0)
    sequences, orders = rollouts(random), random.permuted(np.tile(np.arange(EXPERTS), (3, 1)), axis=1)
    new_ids = orders.argsort(1)
    renumbered = [(ids, new_ids[np.arange(3)[:, None], routing]) for ids, routing in sequences]
    layers = {str(layer): " ".join(map(str, order)) for layer, order in zip(MOE_LAYERS, orders, strict=True)}
    before = as_run(tmp_path / "before", {}, routing=rows_of(sequences, "digests"))
    after = as_run(tmp_path / "after", {"format": 1, "layers": layers}, routing=rows_of(renumbered, "digests"))
    assert column(churn(before, after), "changed_pct") == column(churn(after, before), "changed_pct") == [0] * 3
    unknown = as_run(tmp_path / "unknown", routing=rows_of(renumbered, "digests"))
    assert "a renumbered one" in json.dumps(churn(before, unknown).notes)


@pytest.mark.parametrize("side", ["left", "right", "packed"])
def test_under_attach_an_rl_loops_flips_are_those_of_a_direct_count(tmp_path, side):
    """The weights move between generating and training, which takes the sequences in another order and layout."""
    model, chosen = build("qwen3_moe"), []
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, args: chosen.append(args[1].sort().values))
    lengths, new, order = [9, 6, 8], 7, [2, 0, 1]
    mask = (torch.arange(9) >= 9 - torch.tensor(lengths)[:, None]).long()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with attach(model, tmp_path):
        prompts = torch.randint(2, 64, mask.shape)
        ids = model.eval().generate(
            prompts, attention_mask=mask, min_new_tokens=new, max_new_tokens=new, use_cache=True
        )
        generated = torch.stack([torch.cat([c.view(3, -1, 2) for c in chosen[n::4]], 1) for n in range(4)])
        model.model.layers[1].mlp.gate.weight.data += 0.004 * torch.randn(EXPERTS, 32)
        rows = [ids[row, 9 - lengths[row] :] for row in order]
        if side == "packed":
            batch = {
                "input_ids": torch.cat(rows)[None],
                "position_ids": torch.cat([torch.arange(len(r)) for r in rows])[None],
            }
        else:
            padded = pad_sequence(rows, True, 0, side)
            batch = {
                "input_ids": padded,
                "attention_mask": pad_sequence(list(map(torch.ones_like, rows)), True, 0, side),
            }
        model.train()(**batch, labels=batch["input_ids"]).loss.backward()
        optimizer.step()
    is_real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).flatten().bool()
    trained = torch.stack(chosen[-4:])[:, is_real].split([len(row) for row in rows], 1)
    flips = [
        (generated[:, row, 9 - lengths[row] :] != own[:, :-1]).any(2) for row, own in zip(order, trained, strict=True)
    ]
    responses = 100 * torch.cat([own[:, 1 - new :] for own in flips], 1).any(0).double().mean().item()
    run = Source(tmp_path)
    assert column(churn(run), "changed_pct") == approx((100 * torch.cat(flips, 1).double().mean(1)).tolist())
    assert churn(run, by="part").rows[1]["any_layer_pct"] == approx(responses) and responses > 0
    assert run.query("metrics", "SELECT rollout_changed_pct FROM metrics")[0][0].as_py() == approx(responses)
