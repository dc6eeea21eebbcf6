"""Each question on the public DeepSeek-V2-Lite routing, against the same figure counted token by token in Python."""

import json
import math
import statistics
from collections import Counter, defaultdict
from itertools import combinations

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pytest import approx

from benchmarks.placement import least_peaks
from moescope.analysis.routing.batches import batch_imbalance, capacity_drops
from moescope.analysis.routing.export import export_npz
from moescope.analysis.routing.health import collapse, health
from moescope.analysis.routing.load import expert_load
from moescope.analysis.routing.pairs import coactivation, paths
from moescope.analysis.routing.placement import propose
from moescope.analysis.routing.tokens import specialization
from moescope.analysis.routing.traffic import traffic
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from tests.support import ask

LAYER = Selection(layer=9)


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "routing" / "deepseek_v2_lite"


@pytest.fixture(scope="module")
def source(folder):
    return Source(folder)


@pytest.fixture(scope="module")
def rows(folder):
    return pq.read_table(folder, filters=[("layer", "=", 9)]).to_pylist()


def loads(rows, key=lambda row: None):
    counted = defaultdict(lambda: [0] * 64)
    for row in rows:
        for expert in row["expert_ids"]:
            counted[key(row)][expert] += 1
    return counted


def test_experts_gives_the_published_answers(shared, folder):
    expected = json.loads((shared / "routing" / "expected.json").read_text())
    assert ask("experts", folder)["rows"] == [approx(row, abs=1e-6) for row in expected]


def test_load_by_expert_domain_and_rank(source, rows):
    total = loads(rows)[None]
    assert expert_load(source, LAYER, "expert").table["assignments"].to_pylist() == total
    by_rank = expert_load(source, LAYER, "rank", ep=4).table["assignments"].to_pylist()
    assert by_rank == [sum(total[first : first + 16]) for first in range(0, 64, 16)]
    by_domain = loads(rows, lambda row: row["domain"])
    answer = {row["domain"]: (row["cv"], row["tokens"]) for row in expert_load(source, LAYER, "domain").rows}
    assert answer == {d: approx((statistics.pstdev(n) / statistics.mean(n), sum(n) / 6)) for d, n in by_domain.items()}


def test_health_has_confidence_and_hot_experts_and_a_trained_model_has_not_collapsed(source, rows):
    (row,) = health(source, LAYER).rows
    total = loads(rows)[None]
    entropy = -sum(n / sum(total) * math.log(n / sum(total)) for n in total)
    assert row["confidence"] == approx(statistics.mean(max(r["weights"]) / sum(r["weights"]) for r in rows))
    assert row["top_weight"] == approx(statistics.mean(max(r["weights"]) for r in rows))
    assert row["hot_experts"] == sum(n > 2 * statistics.mean(total) for n in total) > 0
    assert row["spread"] == approx((entropy - math.log(6)) / (math.log(64) - math.log(6)))
    assert collapse(source).table["collapsed"].to_pylist() == [False] * 26


def test_a_sample_is_a_batch_whose_imbalance_the_total_hides(source, rows):
    batches = list(loads(rows, lambda row: row["sample"]).values())
    busiest = sum(max(sum(n[first : first + 8]) for first in range(0, 64, 8)) for n in batches)
    (row,) = batch_imbalance(source, LAYER, ep=8).rows
    assert row["batches"] == 173
    assert row["rank_imbalance"] == approx(busiest / (len(rows) * 6 / 8))
    assert row["batch_max_vio"] == approx(sum(map(max, batches)) / (len(rows) * 6 / 64) - 1)
    assert row["worst_max_vio"] == approx(max(max(n) / statistics.mean(n) for n in batches) - 1)
    assert row["step_max_vio"] == approx(2.168292) and row["step_rank_imbalance"] < row["rank_imbalance"]


def test_dropped_assignments_are_those_that_find_an_expert_full(source, rows):
    capacity = {sample: math.ceil(1.25 * n * 6 / 64) for sample, n in Counter(row["sample"] for row in rows).items()}
    taken, dropped = Counter(), 0
    for row in rows:
        for expert in row["expert_ids"]:
            taken[row["sample"], expert] += 1
            dropped += taken[row["sample"], expert] > capacity[row["sample"]]
    assert capacity_drops(source, LAYER, [1.25]).rows[0]["dropped"] == dropped


def test_specialization_is_the_information_shared_by_domain_and_expert(source, rows):
    joint = np.array(list(loads(rows, lambda row: row["domain"]).values())) / (len(rows) * 6)

    def bits(p):
        return -sum(share * math.log2(share) for share in p.ravel() if share)

    shared_bits = bits(joint.sum(0)) + bits(joint.sum(1)) - bits(joint)
    (row,) = specialization(source, LAYER, "layer").rows
    assert (row["information_bits"], row["specialization"]) == approx((shared_bits, shared_bits / bits(joint.sum(1))))
    (top,) = specialization(source, LAYER, top=1).rows
    taken = [row["domain"] for row in rows if top["expert"] in row["expert_ids"]]
    assert top["domain_share"] == approx(taken.count(top["domain"]) / len(taken))
    assert top["lift"] == approx(top["domain_share"] * len(rows) / sum(r["domain"] == top["domain"] for r in rows))


def test_pairs_that_fire_together(source, rows):
    together = Counter(pair for row in rows for pair in combinations(sorted(row["expert_ids"]), 2))
    answer, n = coactivation(source, LAYER, top=0).rows, loads(rows)[None]
    assert {(row["expert"], row["other_expert"]): row["tokens"] for row in answer} == together
    a, b = answer[0]["expert"], answer[0]["other_expert"]
    assert answer[0]["lift"] == approx(together[a, b] * len(rows) / (n[a] * n[b]))
    assert answer[0]["jaccard"] == approx(together[a, b] / sum(bool({a, b} & set(r["expert_ids"])) for r in rows))


def test_paths_follow_each_token_to_the_next_layer(folder, source, rows):
    later = pq.read_table(folder, filters=[("layer", "=", 10)]).to_pylist()
    following = {(row["sample"], row["position"]): row["expert_ids"] for row in later}
    moves = Counter((a, b) for r in rows for a in r["expert_ids"] for b in following[r["sample"], r["position"]])
    answer = paths(source, LAYER, top=0).rows
    assert {(row["expert"], row["next_expert"]): row["tokens"] for row in answer} == moves
    a, b = answer[0]["expert"], answer[0]["next_expert"]
    assert answer[0]["share"] == approx(moves[a, b] / loads(rows)[None][a])
    assert answer[0]["lift"] == approx(answer[0]["share"] * len(rows) / loads(later)[None][b])


def test_traffic_with_and_without_deduplication(source, rows):
    plain = Counter((row["sample"] % 16, e // 4) for row in rows for e in row["expert_ids"])
    once = Counter((row["sample"] % 16, rank) for row in rows for rank in {e // 4 for e in row["expert_ids"]})
    answer = {(r["from_rank"], r["to_rank"]): (r["assignments"], r["tokens"]) for r in traffic(source, LAYER, 16).rows}
    assert answer == {pair: (plain[pair], once[pair]) for pair in plain}
    links = {row["link"]: row for row in traffic(source, LAYER, 16, ranks_per_node=4, by="link").rows}
    assert links["local"]["assignments"] == sum(n for (a, b), n in plain.items() if a == b)
    assert links["inter_node"]["tokens"] == sum(n for (a, b), n in once.items() if a // 4 != b // 4)
    crossings = sum(len({e // 16 for e in row["expert_ids"]} - {row["sample"] % 16 // 4}) for row in rows)
    assert links["inter_node"]["node_tokens"] == crossings


def test_npz_holds_the_same_routing_and_reads_back(folder, rows, tmp_path):
    law = Source(folder / "law.parquet")
    export_npz(law, tmp_path / "npz", Selection(layer="8-10"), normalize=True)
    arrays = np.load(tmp_path / "npz" / "step-00000001.npz")
    ordered = sorted((row for row in rows if row["domain"] == "law"), key=lambda row: (row["sample"], row["position"]))
    assert arrays["expert_ids"].shape == arrays["gating_weights"].shape == (3, len(ordered), 6)
    assert arrays["expert_ids"][1].tolist() == [row["expert_ids"] for row in ordered]
    weights = np.array([row["weights"] for row in ordered])
    np.testing.assert_allclose(arrays["gating_weights"][1], weights / weights.sum(1, keepdims=True), rtol=1e-5)
    for question in (expert_load, batch_imbalance):
        assert question(Source(tmp_path / "npz"), LAYER).rows == [approx(question(law, LAYER).rows[0])]


def test_a_placement_fitted_on_half_of_the_samples_balances_the_other_half(folder, tmp_path):
    table = pq.read_table(folder)
    even = pc.equal(pc.bit_wise_and(table["sample"], 1), 0)
    pq.write_table(table.filter(even), tmp_path / "half.parquet")
    proposal = propose(Source(tmp_path / "half.parquet"), ep=8, effort=0.3)

    rest = table.filter(pc.invert(even))
    ids = np.stack(rest["expert_ids"].to_numpy())
    layers, samples = rest["layer"].to_numpy(), rest["sample"].to_numpy()
    holder = np.zeros((27, 64), int)
    for layer, ranks in proposal.placement.layers.items():
        assert sorted(np.ravel(ranks)) == list(range(64)) and np.shape(ranks) == (8, 8)
        holder[layer, np.ravel(ranks)] = np.repeat(np.arange(8), 8)
    served = np.zeros((27, samples.max() + 1, 8))
    np.add.at(served, (layers[:, None], samples[:, None], holder[layers[:, None], ids]), 1)
    assert served.max(2).sum() / served.mean(2).sum() <= 1.16

    stated = {row["placement"]: row["held_out_imbalance"] for row in proposal.report.rows}
    assert (
        stated["default"] > stated["by_mean"] > stated["by_covariance"] > proposal.report.rows[-1]["fitted_imbalance"]
    )
    assert proposal.worthwhile


@pytest.mark.exhaustive
@pytest.mark.parametrize(("spare", "most"), [(1, 1.04), (2, 1.01)])
def test_with_copies_the_other_half_is_nearly_even_by_an_lp_solver(folder, tmp_path, spare, most):
    table = pq.read_table(folder)
    even = pc.equal(pc.bit_wise_and(table["sample"], 1), 0)
    pq.write_table(table.filter(even), tmp_path / "half.parquet")
    placement = propose(Source(tmp_path / "half.parquet"), ep=8, spare=spare).placement

    rest = table.filter(pc.invert(even))
    samples = np.unique(rest["sample"].to_numpy(), return_inverse=True)[1]
    loads = np.zeros((27, samples.max() + 1, 64))
    np.add.at(loads, (rest["layer"].to_numpy()[:, None], samples[:, None], np.stack(rest["expert_ids"].to_numpy())), 1)
    peaks = sum(least_peaks(loads[layer], np.array(held)) for layer, held in placement.layers.items())
    assert len(placement.layers) == 26 and peaks / (loads.sum() / 8) <= most
