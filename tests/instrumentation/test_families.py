"""Every MoE family of transformers is recorded as its router chose, or refused when attaching."""

import re
from collections import Counter

import pyarrow.parquet as pq
import pytest
import torch

from moescope.instrumentation import RecordingError, attach
from tests.instrumentation.families import EXPERTS, FAMILIES, build

MASK = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]])
REFUSED = ["nllb_moe", "switch_transformers"]


def router_choice(family, router, output):
    """Expert ids from what a family's router returns, which is not where `attach` reads most of them."""
    match family:
        case "llama4":
            return (output[0] > 0).nonzero()[:, 1].view(-1, 2)
        case "dbrx":
            return output.topk(2).indices
        case "doge":  # The two best sums of a row's score and a column's.
            rows, columns = output.view(2, MASK.numel(), -1)
            return (rows[:, :, None] + columns[:, None, :]).flatten(1).topk(2).indices
        case "jetmoe":
            _, tokens, _, sizes, _ = output
            return torch.arange(EXPERTS).repeat_interleave(torch.tensor(sizes))[tokens.argsort()].view(-1, 2)
        case "zaya":
            return output[2].masked_fill(output[1] == 0, EXPERTS)
    return output[2].view(MASK.numel(), -1)


def watch_routers(family, model, counts):
    def count(layer, router, args, output):
        ids = router_choice(family, router, output)[MASK.flatten().bool()]
        counts.update((layer, expert) for expert in ids.flatten().tolist() if expert < EXPERTS)

    for path, module in model.named_modules():
        is_router = re.search("(Router|Gating|MoEV1Gate)$", type(module).__name__) or path.endswith("router_gate")
        if is_router and not re.search("self_attention|vision", path):
            layer = int(re.search(r"\.(\d+)\.", path)[1])
            module.register_forward_hook(lambda *call, layer=layer: count(layer, *call))


def test_the_sweep_covers_the_families_that_are_not_like_the_others():
    unusual = {"llama4", "gemma4", "dbrx", "doge", "ergo", "jetmoe", "longcat_flash", "zaya", *REFUSED}
    assert unusual <= set(FAMILIES) and len(FAMILIES) >= 63


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in REFUSED])
def test_a_family_is_counted_and_timed(tmp_path, family):
    model, expected = build(family), Counter()
    watch_routers(family, model, expected)
    with attach(model, tmp_path):
        model(input_ids=torch.randint(2, 64, MASK.shape), attention_mask=MASK)[0].square().mean().backward()
    load = pq.read_table(tmp_path / "load").to_pylist()
    assert +Counter({(row["layer"], row["expert"]): row["assignments"] for row in load}) == expected != Counter()
    assert max(row["expert"] for row in load) == EXPERTS - 1
    timed = {(row["layer"], row["stage"], row["phase"]) for row in pq.read_table(tmp_path / "timing").to_pylist()}
    stages = ("attention", "dispatch", "mlp", "combine")
    assert {(layer, stage, phase) for layer, _ in expected for stage in stages for phase in "fb"} - timed == set()
    assert "was not recorded" not in (tmp_path / "run.json").read_text()


@pytest.mark.parametrize("family", REFUSED)
def test_an_encoder_decoder_is_refused_before_anything_is_written(tmp_path, family):
    with pytest.raises(RecordingError, match="encoder's and a decoder's"):
        attach(build(family), tmp_path / "run")
    assert not (tmp_path / "run").exists()
