from itertools import combinations

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from moescope.planning import counts
from moescope.planning.config import load_config, presets
from moescope.planning.hf_config import from_hf
from moescope.trainer.models.build import build_model
from tests.trainer.models.peers import CASES, peer, some_tokens


@pytest.mark.parametrize("preset", presets())
def test_the_shapes_are_those_of_the_model_that_is_built(preset):
    variants = ["model.attention=diff", "model.router=moe++"] if preset == "tiny-gpt-oss" else []
    arch = load_config(preset, variants).model
    assert counts.model_shapes(arch) == {name: tuple(p.shape) for name, p in build_model(arch).named_parameters()}


@pytest.mark.parametrize("case", CASES)
def test_parameters_and_flops_are_what_pytorch_counts_in_transformers(case):
    theirs, tokens = peer(case), some_tokens(shape=(1, 23))
    arch = from_hf(theirs.config.to_diff_dict())
    assert counts.parameters(arch) == theirs.num_parameters()
    if case == "qwen3.5-moe":  # transformers solves its chunks another way. `check model` counts ours.
        return
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        theirs(tokens)
    # Their plain attention also works out the scores that the mask then hides.
    windows = [arch.window(layer) or 23 for layer in range(arch.num_layers)]
    hidden = sum(not 0 <= query - key < window for window in windows for query in range(23) for key in range(23))
    wasted = 2 * hidden * arch.num_heads * (arch.head_dim + arch.value_dim)
    assert counts.flops_per_token(arch, 23) * 23 / 3 == pytest.approx(counter.get_total_flops() - wasted, rel=1e-3)


def test_a_token_of_qwen3_30b_a3b_meets_the_published_three_billion_parameters():
    assert counts.active_parameters(load_config("qwen3-30b-a3b").model) / 1e9 == pytest.approx(3.3, abs=0.06)


@pytest.mark.parametrize("ep", [1, 2, 4, 8])
def test_dispatch_sends_a_token_once_to_each_other_rank_that_it_needs(ep):
    arch = load_config("tiny-qwen3", ["model.top_k=3"]).model
    others = [len({expert // (8 // ep) for expert in chosen} - {0}) for chosen in combinations(range(8), 3)]
    assert counts.dispatch_bytes(arch, len(others), ep) == pytest.approx(sum(others) * 64 * 2)
