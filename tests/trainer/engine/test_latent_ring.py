"""With latent attention the ring passes the latent, and training still matches one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from moescope.trainer.models.linear import Linear, use_fp8
from moescope.trainer.parallel.latent import UpProjection
from tests.trainer.jobs import train, worst, wrap

SETTINGS = "model.num_layers=2 train.global_batch=2 train.micro_batch=2 train.steps=1 data.mask_documents=true"


def log_message_sizes(path):
    @wrap(dist, "batch_isend_irecv")
    def _(exchange, operations):
        with open(path, "a") as file:
            print(operations[0].tensor.numel(), file=file)
        return exchange(operations)


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [("", 4), pytest.param("train.compile=true train.compiler=aot_eager", 2, marks=pytest.mark.exhaustive)],
)
def test_only_the_latent_travels_and_the_gradients_are_those_of_one_process(tmp_path, settings, ranks):
    alone = train(tmp_path / "alone", f"{SETTINGS} {settings}", "tiny-deepseek-v2")
    plant = partial(log_message_sizes, tmp_path / "sizes")
    ring = train(tmp_path / "ring", f"{SETTINGS} {settings} parallel.cp={ranks}", "tiny-deepseek-v2", plant=plant)
    assert worst(ring.tensors(suffix=":exp_avg"), alone.tensors(suffix=":exp_avg"))[0] < 1e-4
    model, tokens = ring.info["config"]["model"], 2 * 32 // ranks
    sizes = set(map(int, (tmp_path / "sizes").read_text().split()))
    assert sizes == {tokens * (model["kv_lora_rank"] + model["rope_dim"])}


def test_in_fp8_the_ring_projects_the_latent_as_the_layers_linear_does():
    torch.manual_seed(0)
    linear, latent = Linear(24, 2 * (8 + 6)), torch.randn(3, 1, 5, 24, requires_grad=True)
    linear.weight.data.normal_()
    use_fp8(linear)
    projected = linear(latent[:, 0]).unflatten(-1, (2, -1)).transpose(1, 2)  # [batch, heads, length, 8 + 6]
    k_rope, d_k, d_v = torch.randn(3, 1, 5, 4), torch.randn(3, 2, 5, 8 + 4), torch.randn(3, 2, 5, 6)
    projected.backward(torch.cat([d_k[..., :8], d_v], dim=-1))

    projection, d_weight = UpProjection(linear.weight.detach(), True, d_k, k_rope), torch.zeros(28, 24)
    k, v = projection.keys_and_values(latent.detach(), k_rope)
    d_latent, _ = projection.backward(latent.detach(), d_k, d_v, d_weight)
    torch.testing.assert_close(torch.cat([k[..., :8], v], dim=-1), projected)
    torch.testing.assert_close((d_latent, d_weight), (latent.grad, linear.weight.grad))
