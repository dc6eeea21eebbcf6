"""What a step asks of the device at DeepSeek-V2-Lite's released widths, counted on the stand-in's fake tensors."""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest

from benchmarks import host
from tests.trainer.jobs import SERVER, wrap


def counted(plant=None, compiled=False):
    with ProcessPoolExecutor(1, SERVER, initializer=plant) as pool:
        return pool.submit(host.count_calls, compiled=compiled).result()


def totals(calls, layer, stage=None):
    chosen = [made for key, made in calls.items() if key[:2] == (host.MICROBATCH, layer) and stage in (None, key[2])]
    return host.totals(sum(chosen, Counter()))


@pytest.fixture(scope="module")
def calls():
    return counted()


def test_an_moe_layer_takes_at_most_100_launches_and_one_host_sync():
    layer = totals(counted(compiled=True), host.LAYER)
    assert 50 < layer["launches"] <= 100
    assert layer["host_syncs"] == 1
    assert layer["nccl"] == 5  # The counts, then tokens and outputs, and the gradients of both.
    assert layer["events"] == 8  # One before and one after each of the four transfers.


def test_three_kernels_prepare_the_dispatch_and_a_fourth_packs_it(calls):
    dispatch = host.totals(calls[host.MICROBATCH, host.LAYER, "dispatch", "f"])
    assert (dispatch["triton"], dispatch["nccl"], dispatch["aten"]) == (4, 2, 1)  # The last is the host's read.


def test_only_the_dispatch_stops_the_host(calls):
    stopping = {key[1:] for key, made in calls.items() if key[2] and host.totals(made)["host_syncs"]}
    assert stopping == {(host.LAYER, "dispatch", "f")}


def test_the_head_and_the_embedding_make_no_gradient_of_their_own_tables(calls):
    names = Counter()
    for (microbatch, _, stage, phase), made in calls.items():
        if microbatch == host.MICROBATCH and stage in ("embed", "head"):
            names.update({(stage, phase, name): times for (_, name), times in made.items()})
    assert {name for stage, phase, name in names if (stage, phase) == ("embed", "b")} == {"_to_copy", "index_put_"}
    assert not {"mm", "addmm"} & {name for stage, phase, name in names if (stage, phase) == ("head", "b")}
    assert names["head", "f", "addmm"] == names["head", "f", "cross_entropy_rows"] == 1  # Into fp32, in one chunk.


def read_a_value_in_the_experts():
    from moescope.trainer.models.layer import Layer

    wrap(Layer, "mlp")(lambda mlp, *args: args[-1].tolist() and mlp(*args))


@pytest.mark.exhaustive
def test_a_planted_host_sync_is_counted():
    assert totals(counted(read_a_value_in_the_experts), host.LAYER, "mlp")["host_syncs"] == 1
