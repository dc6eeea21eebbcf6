"""The routing questions on inputs small enough to work by hand."""

import json
import math

import numpy as np
import pyarrow.parquet as pq
import pytest
from pytest import approx

from moescope.analysis.routing.batches import batch_imbalance, capacity_drops
from moescope.analysis.routing.churn import churn
from moescope.analysis.routing.export import export_npz
from moescope.analysis.routing.health import collapse, collapsed_rows, health
from moescope.analysis.routing.load import expert_load
from moescope.analysis.routing.pairs import coactivation, paths
from moescope.analysis.routing.placement import propose
from moescope.analysis.routing.tokens import specialization, typical_tokens
from moescope.analysis.routing.traffic import traffic
from moescope.analysis.selection import Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.source import Source
from moescope.cli import routing as commands
from moescope.cli.main import app
from moescope.cli.placement import placement
from moescope.instrumentation import schema
from moescope.instrumentation.writer import write_blocks
from moescope.planning import packing
from moescope.planning.errors import CannotAnswer, InputError
from tests.routing_files import column, tokens, write_routing, write_run


def load_rows(steps, counts_at):
    """`counts_at(step)` gives each layer's counts, at two experts a token."""
    return [
        (step, layer, expert, n, sum(counts) // 2)
        for step in steps
        for layer, counts in enumerate(counts_at(step))
        for expert, n in enumerate(counts)
    ]


def test_balance_counts_unused_experts(tmp_path):
    source = Source(write_routing(tmp_path / "r.parquet", tokens([0, 1], [0, 1], [0, 2], [0, 2])))
    figures = {"max_vio": 1, "cv": math.sqrt(2) / 2, "entropy": 0.75, "dead_experts": 1}  # Of 4, 2, 2 and 0.
    assert expert_load(source).rows == [approx({"layer": 0, "tokens": 4, "assignments": 8} | figures)]
    assert column(expert_load(source, by="expert"), "assignments") == [4, 2, 2, 0]
    assert column(expert_load(source, by="expert"), "load_ratio") == [2, 1, 1, 0]


def test_tokens_may_take_varying_numbers_of_experts(tmp_path):
    source = Source(write_routing(tmp_path / "r.parquet", tokens([0], [], [3, 1, 0]), top_k=3))
    assert (column(expert_load(source), "tokens"), column(expert_load(source), "assignments")) == ([3], [4])
    assert column(health(source), "experts_per_token") == [approx(4 / 3)]
    assert column(health(source), "confidence") == [approx((1 + 6 / 11) / 2)]
    assert sum(column(traffic(source, ep=2), "tokens")) == 3
    export_npz(source, tmp_path / "npz", normalize=True)
    arrays = np.load(tmp_path / "npz" / "step-00000001.npz")
    assert arrays["expert_ids"].tolist() == [[[0, -1, -1], [-1, -1, -1], [3, 1, 0]]]
    assert arrays["gating_weights"].sum(2).tolist() == [approx([1, 0, 1])]
    assert expert_load(Source(tmp_path / "npz")).rows == expert_load(source).rows
    with pytest.raises(InputError, match="is not overwritten"):
        export_npz(source, tmp_path / "npz")


@pytest.mark.parametrize(
    ("summarised", "sealed"),
    [(False, []), (True, []), (True, range(7)), (True, [0, 1, 2]), (True, [4, 5])],
    ids=["direct", "by the reader", "by the recorder", "by the recorder first", "by the recorder later"],
)
def test_a_long_run_gives_exact_sums_for_any_steps(tmp_path, monkeypatch, summarised, sealed):
    monkeypatch.setattr(layout, "DIRECT_BYTES", 0 if summarised else 1 << 40)
    rows = load_rows(range(1, 1051), lambda step: [[step, step, 2, 0], [6, 0, 0, 0]])
    source = Source(write_run(tmp_path, 4, 2, parts=7, load=rows))
    for part in (schema.parts(source.path, "load")[index] for index in sealed):
        load = pq.read_table(part, columns=["step", "layer", "expert", "assignments", "tokens"])
        write_blocks(load.append_column("padding", [np.zeros(len(load), np.int64)]), part)
    for text, steps in {
        None: range(1, 1051),
        "37-842": range(37, 843),
        "101-200,150-310,999-5000": [*range(101, 311), *range(999, 1051)],
        "5": [5],
    }.items():
        where = Selection(step=text, layer=0)
        assert column(expert_load(source, where, "expert"), "assignments") == [sum(steps)] * 2 + [2 * len(steps), 0]
        buckets = expert_load(source, where, "step", buckets=4).rows
        assert len(buckets) <= 5
        for bucket in buckets:
            assert bucket["tokens"] == sum(step + 1 for step in steps if bucket["step"] <= step <= bucket["last_step"])
        assert sum(bucket["tokens"] for bucket in buckets) == sum(steps) + len(steps)
    assert len(expert_load(source, by="step", buckets=0).rows) == 2100
    for nothing in (Selection(step=2000), Selection(layer=3)):
        with pytest.raises(CannotAnswer, match="selects nothing"):
            expert_load(source, nothing)


@pytest.mark.parametrize("steps", [60, 2000])
def test_collapse_is_dated_from_where_it_began_and_a_dip_that_heals_is_none(tmp_path, steps):
    began = steps // 2 + 3

    def skewed(share):
        return [round(400 * share)] * 2 + [round(400 * (1 - share) / 3)] * 6

    def counts_at(step):
        sliding = min(0.5 + (step - began) / 20, 1) if step >= began else 0.25
        return [skewed(0.25), skewed(sliding), skewed(1 if 5 < step < 20 or step == steps else 0.25)]

    run = Source(write_run(tmp_path, 8, 2, load=load_rows(range(1, steps + 1), counts_at)))
    report = collapse(run)
    assert collapsed_rows(run, Selection()) == [report.rows[1]]
    assert collapsed_rows(run, Selection(step=f"1-{began - 1}")) == []
    assert column(report, "collapsed") == [False, True, False]
    assert column(report, "began_step") == [None, began, None]
    assert report.rows[1] | {"spread_now": round(report.rows[1]["spread_now"], 9)} == {
        "layer": 1,
        "collapsed": True,
        "began_step": began,
        "spread_before": approx(1),
        "spread_now": 0,
        "dead_experts": 6,
        "busiest_experts": "0, 1",
    }


@pytest.fixture
def moved(tmp_path):
    """Two ranks. Each batch sends 6, 4, 1 and 1 to the experts, and from step 2 experts 0 and 1 live apart."""
    segments = [
        {"first_step": 1, "last_step": 1, "mesh": {"ep": 2}, "placement": None},
        {"first_step": 2, "last_step": None, "mesh": {"ep": 2}, "placement": {"0": [[0, 2], [1, 3]]}},
    ]
    sent = {0: [4, 2, 0, 0], 1: [2, 2, 1, 1]}
    dispatch = [(s, 0, 0, 0, rank, e, n, 3) for s in (1, 2) for rank in sent for e, n in enumerate(sent[rank])]
    load = load_rows((1, 2), lambda step: [[6, 4, 1, 1]])
    routing = [(step, 0, step, 0, [0, 1], [0.5, 0.5], 1, 0, 0, 0, None) for step in (1, 2)]
    return Source(write_run(tmp_path, 4, 2, segments, dispatch=dispatch, load=load, routing=routing))


def test_each_step_is_judged_under_the_placement_then_in_force(moved):
    assert column(batch_imbalance(moved, by="step"), "rank_imbalance") == approx([10 / 6, 7 / 6])
    assert column(batch_imbalance(moved, by="batch"), "step") == [1, 2]
    assert column(batch_imbalance(moved, by="step", ep=4), "rank_imbalance") == [2, 2]
    assert column(expert_load(moved, by="rank"), "assignments") == [10 + 7, 2 + 5]
    assert column(expert_load(moved, Selection(rank=1), by="rank"), "assignments") == [7]
    assert [(row["assignments"], row["tokens"]) for row in traffic(moved).rows] == [(0, 0), (0, 0), (3, 2), (1, 1)]
    held = moved.query(
        "placement", "SELECT list(ep_rank ORDER BY expert) AS r FROM placement WHERE layer = 0 AND first_step = 2"
    )
    assert held["r"].to_pylist() == [[0, 1, 0, 1]]


def test_selecting_a_rank_counts_the_tokens_that_it_routed(moved):
    assert column(expert_load(moved, Selection(rank=0), "expert"), "assignments") == [8, 4, 0, 0]
    assert column(health(moved, Selection(rank=0)), "tokens") == [3, 3]


def test_only_the_latest_batches_of_a_long_run_are_read_and_a_note_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "DIRECT_BYTES", 0)
    monkeypatch.setattr(layout, "DISPATCH_ROWS", 12)
    dispatch = [(step, 0, 0, 0, 0, expert, 1, 2) for step in range(1, 11) for expert in range(4)]
    report = batch_imbalance(Source(write_run(tmp_path, 4, 2, dispatch=dispatch)), by="step")
    assert column(report, "step") == [8, 9, 10] and "last 3 of 10 sampled steps" in report.notes[0]


def test_capacity_is_rounded_up_once_and_pooling_evens_batches_out(tmp_path):
    rows = tokens(*[[0]] * 20, sample=0) + tokens(*[[1]] * 20, sample=1)
    source = Source(write_routing(tmp_path / "r.parquet", rows, experts=2, top_k=1))
    assert column(capacity_drops(source, factors=[1, 1.1, 1.11, 2]), "dropped") == [20, 18, 16, 0]
    assert column(capacity_drops(source, factors=[1], pool=2), "dropped") == [0]


def test_typical_tokens_are_those_taken_beyond_their_share_and_read_as_text(tmp_path):
    common = tokens(*[[0]] * 6, *[[1]] * 6, token_id=0)
    rows = common + tokens(*[[1]] * 4, token_id=1, sample=1)
    source = Source(write_routing(tmp_path / "r.parquet", rows, top_k=1))
    stated = {"model": {"vocab": {"the": 0, "ĠcafÃ©Ċ": 1}}, "decoder": {"type": "ByteLevel"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(stated))
    (row,) = typical_tokens(source, expert=1, top=1, tokenizer=tmp_path).rows
    assert row == {"layer": 0, "expert": 1, "token_id": 1, "token": "' café\\n'", "assignments": 4} | {
        "share": 1,
        "lift": approx(16 / 10),
    }
    with pytest.raises(InputError, match="experts 0 to 3"):
        typical_tokens(source, expert=4)


def test_churn_compares_sets_of_experts_and_first_choices_by_weight(tmp_path):
    a = Source(write_routing(tmp_path / "a.parquet", tokens([0, 1], [0, 1], [0, 1], [0, 1], token_id=7)))
    other = tokens([1, 0], [1, 0], [0, 2], [2, 3], token_id=7, step=50)
    other[0]["weights"] = [0.25, 0.5]  # Listed in another order, and otherwise the same.
    b = Source(write_routing(tmp_path / "b.parquet", other))
    expected = {"layer": 0, "tokens": 4, "changed_pct": 50, "top_changed_pct": 50, "moved_pct": 37.5}
    assert expected.items() <= churn(a, b).rows[0].items()
    assert churn(a, b, Selection(step=1), other_step=50).rows == churn(a, b).rows
    assert column(churn(a, a, by="step"), "changed_pct") == [0]
    for rows, cause in ((tokens([0, 1], token_id=8), "different tokens"), (tokens([0, 1], sample=5), "share no token")):
        with pytest.raises(CannotAnswer, match=cause):
            churn(a, Source(write_routing(tmp_path / "c.parquet", rows)))


def test_what_a_source_cannot_show_is_said_and_never_zero(tmp_path):
    bare = Source(write_routing(tmp_path / "r.parquet", tokens([0], [1]), top_k=1))
    for question in (specialization, typical_tokens, coactivation, paths, traffic, collapse):
        with pytest.raises(CannotAnswer):
            question(bare)
    with pytest.raises(CannotAnswer, match="one batch"):
        propose(bare, ep=2)
    with pytest.raises(InputError, match="Use one of 2, 4"):
        propose(bare, ep=3)
    with pytest.raises(CannotAnswer, match="no routing"):
        expert_load(Source(write_run(tmp_path / "dense", 0, 0)))
    assert column(batch_imbalance(bare), "rank_imbalance") == [None]


def test_experts_that_surge_together_are_put_apart_though_their_means_are_equal(tmp_path):
    surges = [[0, 2], [0, 2], [1, 3], [1, 3]]
    rows = [row for sample in range(40) for row in tokens(*[surges[sample % 4]] * 5, sample=sample)]
    source = Source(write_routing(tmp_path / "r.parquet", rows))
    proposal = propose(source, ep=2)
    assert column(proposal.report, "held_out_imbalance") == [1, 2, 1]  # The default, by mean, by covariance.
    assert all(set(held) not in ({0, 2}, {1, 3}) for held in proposal.placement.layers[0])
    assert not proposal.worthwhile and proposal.report.notes[0].startswith("Not worth applying")


def test_a_gain_that_does_not_last_is_not_claimed(tmp_path):
    def counts(step):
        return [9, 9, 1, 1] if step <= 6 else [9, 1, 9, 1]

    dispatch = [(step, 0, 0, 0, 0, e, n, 10) for step in range(1, 9) for e, n in enumerate(counts(step))]
    proposal = propose(Source(write_run(tmp_path, 4, 2, dispatch=dispatch)), ep=2)
    assert column(proposal.report, "held_out_imbalance")[0] == 1 and not proposal.worthwhile
    assert proposal.placement.layers[0] == [[0, 3], [1, 2]]


def test_the_search_finds_the_packing_that_trying_all_of_them_does():
    from itertools import permutations

    random = np.random.default_rng(0)
    moments = np.stack([packing.moments(random.poisson(5, (12, 6)), np.ones(12)) for _ in range(20)])

    def cost(matrix, ranks):
        return sum(matrix[np.ix_(held, held)].sum() for held in ranks)

    found = packing.swap(moments, np.tile(np.arange(6).reshape(3, 2), (20, 1, 1)), 240)
    every = [ranks for order in permutations(range(6)) if (np.diff(ranks := np.reshape(order, (3, 2))) > 0).all()]
    for matrix, ranks in zip(moments, found, strict=True):
        assert cost(matrix, ranks) == approx(min(cost(matrix, candidate) for candidate in every))


def test_every_question_is_a_command(tmp_path):
    from typer.testing import CliRunner

    rows = [
        row
        for layer in (0, 1)
        for sample in range(4)
        for row in tokens(
            *[[0, 1 + sample % 3]] * 4, layer=layer, sample=sample, token_id=sample, domain="b" if sample % 2 else "a"
        )
    ]
    file, plan = str(write_routing(tmp_path / "r.parquet", rows)), str(tmp_path / "plan.json")
    extra = {"placement": ["--ep", "2", "--to", plan], "churn": [file], "traffic": ["--placement", plan]}
    extra |= {"routing": ["--to-npz", str(tmp_path / "npz")], "capacity": ["--factor", "1.5"]}
    for command in (placement, *commands.QUESTIONS):
        name = command.__name__.replace("_", "-")
        done = CliRunner().invoke(app, [name, file, *extra.get(name, []), "--layer", "0-1", "--format", "json"])
        assert done.exit_code == 0 and json.loads(done.stdout)["rows"], (name, done.output, done.exception)
        assert json.loads(done.stdout)["headline"].endswith("."), name
    assert json.loads((tmp_path / "plan.json").read_text())["layers"].keys() == {"0", "1"}


def test_with_tensor_parallelism_an_ep_groups_ranks_are_tp_apart(tmp_path):
    """Ranks 0 and 2 are one group, and 1 and 3 the other. Rank r sends r + 1 tokens, all to its group's last rank."""
    segments = [{"first_step": 1, "last_step": None, "mesh": {"ep": 2, "tp": 2}, "placement": None}]
    dispatch = [(1, 0, 0, rank % 2, rank, 3, rank + 1, rank + 1) for rank in range(4)]
    routing = [(1, 0, r, at, [3], [1.0], r, r % 2, 0, None, None) for r in range(4) for at in range(r + 1)]
    source = Source(write_run(tmp_path, 4, 1, segments, dispatch=dispatch, routing=routing))
    assert column(expert_load(source, by="rank"), "assignments") == [0, 0, 4, 6]
    assert column(traffic(source), "assignments") == [0, 3, 0, 7]


def test_work_counts_padding_and_balance_does_not(tmp_path):
    """On each of two ranks, 4 real tokens take an expert each, and 4 of padding all take expert 0."""
    segments = [{"first_step": 1, "last_step": None, "mesh": {"ep": 2}, "placement": None}]
    places = [(step, rank, at) for step in (1, 2) for rank in (0, 1) for at in range(4)]
    tables = {
        "load": [(step, 0, expert, 2, 8, 8 * (expert == 0), 8) for step in (1, 2) for expert in range(4)],
        "dispatch": [(step, 0, 0, 0, rank, at, 1, 4, 4 * (at == 0), 4) for step, rank, at in places],
        "routing": [(step, 0, rank, at, [at], [1.0], rank, 0, 0) for step, rank, at in places],
        "padding_routing": [(step, 0, rank, 4 + at, [0], [1.0], rank, 0, 0) for step, rank, at in places],
    }
    run = write_run(tmp_path, 4, 1, segments, **tables)
    schema.write_run(run, schema.read_run(run) | {"sizes": {"hidden_size": 250_000, "activation_bytes": 4}})
    source = Source(run)
    assert column(expert_load(source), "max_vio") == [0]
    report = batch_imbalance(source)
    assert column(report, "rank_imbalance") == [12 / 8] and "50.0% of their work" in report.notes[0]
    assert report.headline == "A batch's busiest rank takes 1.500 times the mean."
    assert column(propose(source, ep=2).report, "held_out_imbalance")[0] == 12 / 8
    report = traffic(source)
    assert column(report, "assignments") == column(report, "tokens_mb") == [12, 4, 12, 4]
    assert report.headline.startswith("Dispatch sent 16.0 MB") and "from rank 1 to 0, has 12.0 MB" in report.headline
    assert traffic(source, ep=4).headline.startswith("On 4 ranks, which is not how it ran, dispatch would send")
    assert "would take, at ep 4" in batch_imbalance(source, ep=4).headline


def test_an_expert_that_takes_every_token_is_named(tmp_path):
    varied = [[expert % 4, (expert + 1) % 4] for expert in range(200)]
    always = [[3, expert % 3] for expert in range(200)]
    rows = tokens(*varied) + tokens(*always, layer=1) + tokens([0, 1], *always[1:], layer=2)
    source = Source(write_routing(tmp_path / "r.parquet", rows))
    assert not expert_load(source, Selection(layer=0)).notes
    report = expert_load(source, Selection(layer="0-1"), by="expert")
    assert report.notes[0].startswith("Expert 3 of layer 1 takes every token")
    assert report.headline == "Expert 3 of layer 1 is the busiest, at 2.00 times the mean."
    assert "layer 1 and expert 3 of layer 2 each take nearly every token (99.5%" in expert_load(source).notes[0]


def test_one_experts_domains_can_be_looked_up(tmp_path):
    rows = tokens([0, 1], [0, 1], [0, 2], [0, 3], domain="code") + tokens(
        *[[2, 3]] * 3, [1, 2], sample=1, domain="prose"
    )
    report = specialization(Source(write_routing(tmp_path / "r.parquet", rows)), expert=2)
    assert [(row["expert"], row["domain"], row["domain_share"]) for row in report.rows] == [
        (2, "prose", 0.8),
        (2, "code", 0.2),
    ]
    assert "expert 2 in layer 0: prose is 80% of its load, 1.60 times chance" in report.headline
