"""Advice on spare experts, and the questions on a run that had them, on inputs small enough to work by hand."""

import json
import shutil

import numpy as np
import pytest
from pytest import approx
from typer.testing import CliRunner

from moescope.analysis.prediction import loads
from moescope.analysis.routing.batches import batch_imbalance
from moescope.analysis.routing.load import expert_load
from moescope.analysis.routing.placement import propose
from moescope.analysis.routing.traffic import traffic
from moescope.analysis.selection import Selection
from moescope.analysis.sources.dispatch import read_batches, served
from moescope.analysis.sources.source import Source
from moescope.cli.main import app
from moescope.instrumentation import schema
from moescope.planning.config import load_config, to_dict
from moescope.planning.copies import choose_copies, forecast
from moescope.planning.errors import CannotAnswer, InputError
from moescope.planning.packing import eplb
from moescope.planning.placement import Placement
from tests.linear_programme import least_peak
from tests.routing_files import column, tokens, write_routing, write_run

EP_2 = [{"first_step": 1, "last_step": None, "mesh": {"ep": 2}, "placement": None}]
# One token an entry. Rank 0 is home to experts 0 and 1, which get 7 of the 8.
ROUTED = {0: [0, 0, 1, 0], 1: [0, 2, 0, 0]}
COPIES = Placement(2, {0: [[0, 1, 2], [2, 3, 0]]}, spare=1)


@pytest.fixture
def run(tmp_path):
    """In both steps rank 1's copy of expert 0 took 2, which is less than the best split would give it."""
    steps, experts = (1, 2), range(4)
    dispatch = [(s, 0, 0, 0, r, e, ids.count(e), 4) for s in steps for r, ids in ROUTED.items() for e in experts]
    routing = [
        (step, 0, rank, position, [expert], [1.0], rank, 0, 0, None, None)
        for step in steps
        for rank, ids in ROUTED.items()
        for position, expert in enumerate(ids)
    ]
    copies = [row for step in steps for row in [(step, 0, 0, 0, 0, 2, 0), (step, 0, 0, 0, 1, 0, 2)]]
    return write_run(tmp_path / "run", 4, 1, EP_2, 2, dispatch=dispatch, routing=routing, copies=copies)


def test_a_run_with_copies_is_judged_by_what_its_ranks_served(run):
    source = Source(run)
    assert column(expert_load(source, by="rank"), "assignments") == [10, 6]
    assert column(expert_load(source, Selection(step="2", rank="1"), by="rank"), "assignments") == [3]
    assert column(expert_load(source, by="rank", ep=4), "assignments") == [12, 2, 2, 0]
    (row,) = batch_imbalance(source).rows
    assert row["rank_imbalance"] == row["step_rank_imbalance"] == 5 / 4
    assert served(read_batches(source, Selection()), source.run.placements, as_run=True).tolist() == [[5, 3], [5, 3]]
    # The copy took the batch's first two, which are rank 0's.
    assert column(traffic(source), "assignments") == [4, 4, 6, 2]
    assert column(traffic(source, Selection(rank="1", step="1")), "assignments") == [0, 0, 3, 1]
    assert column(propose(source, ep=2).report, "held_out_imbalance")[:2] == [7 / 4, 5 / 4]  # The default, current.


def test_another_placement_is_judged_by_its_own_copies_or_none(run):
    source = Source(run)
    assert column(batch_imbalance(source, placement=Placement(2)), "rank_imbalance") == [7 / 4]
    assert column(batch_imbalance(source, placement=COPIES), "rank_imbalance") == [1]
    assert column(traffic(source, placement=Placement(2)), "assignments") == [8, 0, 6, 2]
    assert column(traffic(source, placement=COPIES), "assignments") == [2, 6, 6, 2]
    assert loads.served(source, [1], None, spare=0)[1].tolist() == [[7, 1]]
    assert loads.served(source, [1], None, spare=1)[1].tolist() == [[4, 4]]


def test_steps_whose_copies_are_lost_are_left_out_and_never_judged_by_homes(run):
    schema.parts(run, "copies")[0].unlink()
    for report in (batch_imbalance(Source(run)), expert_load(Source(run), by="rank"), traffic(Source(run))):
        assert any("`copies` lacks rows of step 1" in note for note in report.notes)
    assert column(expert_load(Source(run), by="rank"), "assignments") == [5, 3]
    shutil.rmtree(run / "copies")
    config = to_dict(load_config("tiny-qwen3", ["parallel.ep=2", "parallel.spare_experts=1"]))
    schema.write_run(run, schema.read_run(run) | {"config": config})
    with pytest.raises(CannotAnswer, match="what their ranks served is not known"):
        batch_imbalance(Source(run))


def test_eplb_replicates_the_most_loaded_and_packs_the_heaviest_first():
    # Expert 0 has 90, and then 45 for each replica, less than expert 1's 50. That makes 45, 45, 25, 25, 20, 10.
    assert eplb(np.array([[90, 50, 20, 10]]), ranks=2, spare=1).tolist() == [[0, 1, 2], [0, 1, 3]]


@pytest.fixture
def hot(tmp_path):
    """Expert 5 of 8 takes half of layer 1's tokens, so no rank of four can hold it alone."""
    random = np.random.default_rng(0)
    rows = [
        row
        for sample in range(24)
        for row in tokens(*random.choice(8, (64, 1), p=[1 / 14] * 5 + [0.5] + [1 / 14] * 2), sample=sample, layer=1)
    ]
    return write_routing(tmp_path / "hot.parquet", rows, experts=8, top_k=1)


def test_copies_are_advised_for_an_expert_that_no_placement_can_help_and_priced(hot):
    model = load_config("tiny-qwen3").model
    proposal = propose(Source(hot), ep=4, spare=1, effort=0.2, ranks_per_node=2, model=model)
    rows = {row["placement"]: row for row in proposal.report.rows}
    assert rows["by_covariance"]["held_out_imbalance"] > 2 > rows["eplb"]["held_out_imbalance"]
    assert rows["eplb"]["held_out_imbalance"] > 1.06 > rows["with_copies"]["held_out_imbalance"]
    assert proposal.worthwhile and proposal.name == "with_copies"
    parameters = 3 * model.hidden_size * model.expert_width
    assert rows["with_copies"]["memory_mb"] == rows["with_copies"]["traffic_mb"] == approx(parameters * (2 + 4) / 1e6)
    assert (rows["default"]["memory_mb"], rows["with_copies"]["more_experts_pct"]) == (0, 50)
    assert sum(5 in held for held in proposal.placement.layers[1]) >= 3
    assert "1 selected layer" in propose(Source(hot), Selection(layer="1"), ep=4, spare=1, effort=0).verdict
    with pytest.raises(InputError, match="Use 0 to 6"):
        propose(Source(hot), ep=4, spare=7)


def test_counts_alone_will_do_and_nothing_is_called_held_out(tmp_path):
    counts = [60, 4, 4, 4, 2, 2, 2, 2]
    run = write_run(tmp_path, 8, 1, load=[(1, 0, expert, n, 80) for expert, n in enumerate(counts)])
    proposal = propose(Source(run), ep=4, spare=1, effort=0.2)
    assert set(column(proposal.report, "held_out_imbalance")) == {None} and proposal.noise is None
    assert least_peak(np.array(counts), proposal.placement.layers[0]) == approx(20)
    assert proposal.verdict.startswith("Worth applying: on these counts")


def test_sglangs_file_has_one_key_and_a_row_of_all_slots_for_every_layer(hot, tmp_path):
    words = ["placement", str(hot), "--ep", "4", "--spare", "1", "--for", "sglang", "--effort", "0.2", "--to"]
    done = CliRunner().invoke(app, [*words, str(tmp_path / "map.json"), "--model", "tiny-qwen3"])
    assert done.exit_code == 0 and "--ep-num-redundant-experts 4" in done.output
    ((key, rows),) = json.loads((tmp_path / "map.json").read_text()).items()
    assert (key, np.shape(rows)) == ("physical_to_logical_map", (load_config("tiny-qwen3").model.num_layers, 12))
    assert all(set(row) == set(range(8)) for row in rows)
    assert all(5 in rows[1][rank * 3 : rank * 3 + 3] for rank in range(4))
    assert (
        CliRunner().invoke(app, [*words, str(tmp_path / "map.txt")]).exit_code and not (tmp_path / "map.txt").exists()
    )


def static_dispatch(row, ep, node, seed):
    """For each sender and expert, the rank that SGLang ties it to: its own, else its node's first, else any."""
    random, ranks = np.random.default_rng(seed), np.arange(len(row)) // (len(row) // ep)

    def receiver(sender, holders):
        near = [rank for rank in holders if rank // node == sender // node]
        return sender if sender in holders else near[0] if 0 < len(near) < len(holders) else random.choice(holders)

    return [
        [receiver(sender, ranks[row == expert].tolist()) for expert in range(row.max() + 1)] for sender in range(ep)
    ]


@pytest.mark.parametrize(("ep", "node"), [(8, 8), (16, 4)])
def test_sglangs_report_is_what_its_default_dispatch_gives(tmp_path, ep, node):
    counts = np.random.default_rng(0).lognormal(6, 1.3, (6, 64)).astype(int)
    (tmp_path / "counts.json").write_text(json.dumps({"logical_count": counts.tolist()}))
    options = {"spare": 1, "target": "sglang", "ranks_per_node": node, "effort": 0.1}
    proposal = propose(Source(tmp_path / "counts.json"), ep=ep, **options)
    peaks = [
        np.bincount(np.ravel(static_dispatch(np.ravel(held), ep, node, seed)), np.tile(counts[layer], ep)).max()
        for layer, held in proposal.placement.layers.items()
        for seed in range(20)
    ]
    reported = {row["placement"]: row["fitted_imbalance"] for row in proposal.report.rows}
    assert reported["with_copies"] == approx(sum(peaks) / 20 / counts.sum(), rel=0.02)
    assert f"to {reported['with_copies']:.3f}" in proposal.report.headline


@pytest.fixture
def grouped(tmp_path):
    """As in DeepSeek-V3, a token takes 4 experts from 2 of 8 groups. The file does not say so."""
    random = np.random.default_rng(0)
    popularity, rows = random.normal(0, 0.7, 32), []
    for sample in range(16):
        scores = (random.gumbel(size=(128, 32)) + popularity).reshape(128, 8, 4)
        is_open = scores.max(2).argsort().argsort() >= 6
        rows += tokens(*np.where(is_open[..., None], scores, -9).reshape(128, 32).argsort()[:, -4:], sample=sample)
    return Source(write_routing(tmp_path / "grouped.parquet", rows, experts=32, top_k=4))


@pytest.mark.parametrize("spare", [0, 1])
def test_a_placement_adds_no_traffic_between_nodes_where_the_router_limits_groups(grouped, spare):
    proposal = propose(grouped, ep=8, spare=spare, ranks_per_node=2, effort=0.2)
    default, placed = (
        traffic(grouped, ranks_per_node=2, placement=placement, by="link").rows[-1]["node_tokens"]
        for placement in (Placement(8), proposal.placement)
    )
    assert placed == default and proposal.gain > 0 and "stays on its node" in proposal.report.notes[1]


def test_sglangs_replicas_leave_a_groups_node_only_to_stand_in_every_node(grouped):
    proposal = propose(grouped, ep=8, spare=2, target="sglang", ranks_per_node=2, effort=0.2)
    on_nodes = np.reshape(proposal.placement.layers[0], (4, -1))
    for expert in range(32):
        assert np.flatnonzero((on_nodes == expert).any(1)).tolist() in ([expert // 8], [0, 1, 2, 3])


def test_experts_of_a_router_without_groups_move_between_nodes(tmp_path):
    choices = (np.random.default_rng(0).gumbel(size=(16, 128, 32)) + np.linspace(0, 2, 32)).argsort()[..., -4:]
    rows = [row for sample in range(16) for row in tokens(*choices[sample], sample=sample)]
    proposal = propose(Source(write_routing(tmp_path / "r.parquet", rows, 32, 4)), ep=8, ranks_per_node=2, effort=0.2)
    assert proposal.gain > 0.4


def test_copies_that_are_chosen_again_can_be_kept_within_their_nodes():
    scenarios, homes = forecast(np.array([[90, 80, 70, 60, 1, 1, 1, 1]])), np.arange(8).reshape(4, 2)
    nodes = np.array([0, 0, 1, 1])
    assert (choose_copies(scenarios, homes, 1, nodes)[2:] < 4).all()
    assert (choose_copies(scenarios, homes, 1, nodes, within_nodes=True)[:, 0] // 4 == nodes).all()
