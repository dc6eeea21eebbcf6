"""Imbalance in transformers' own Trainer on two ranks: found, cured by the advised command, validated and measured.

    python -m benchmarks.cure [--repeats N] [--out FOLDER]

The model's router sends most tokens to rank 0's experts. After a first run has given the advice, runs of the model and
of its renumbered copy take turns, since a shared machine's speed drifts. Each prediction is made from the former alone.
"""

import argparse
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.spares import ask, moescope, step_ms

STEPS, LENGTH, BATCH, VOCAB = 12, 128, 8, 512
TOLERANCE = 0.2


def write_skewed_model(folder: Path) -> None:
    """Wide experts behind little attention. All tokens share a direction, which the first four experts' rows follow."""
    import torch
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": VOCAB, "hidden_size": 256, "num_hidden_layers": 2, "moe_intermediate_size": 1024}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(num_experts=8, num_experts_per_tok=2, use_cache=False, **sizes, **heads))
    with torch.no_grad():
        model.model.embed_tokens.weight.normal_()[:, 0] = 4
        for layer in model.model.layers:
            layer.mlp.gate.weight[:, 0] = torch.tensor([0.12] * 4 + [0] * 4)
    model.save_pretrained(folder)


def train_on_this_rank(pairs: list[str]) -> None:
    """Each pair is a model's folder and a run's."""
    import torch
    import torch.distributed as dist
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
    from transformers.distributed import DistributedConfig

    from moescope.instrumentation import attach

    dist.init_process_group("gloo")
    text = torch.randint(VOCAB, (2 * STEPS * BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
    for folder, run in zip(pairs[::2], pairs[1::2], strict=True):
        model = AutoModelForCausalLM.from_pretrained(
            folder, distributed_config=DistributedConfig(fsdp_size=2, ep_size=2)
        )
        arguments = TrainingArguments(
            f"{run}-trainer", max_steps=STEPS, per_device_train_batch_size=BATCH, learning_rate=1e-3, optim="sgd",
            use_cpu=True, save_strategy="no", logging_steps=1, disable_tqdm=True, report_to=[],
        )  # fmt: skip
        trainer = Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in text])
        with attach(model, run):
            trainer.train()
    dist.destroy_process_group()


def train(*pairs: Path) -> None:
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [*launch, "-m", "benchmarks.cure", "--train", *map(str, pairs)]
    done = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)


def follow_the_advice(run: Path, model: Path, renumbered: Path) -> None:
    """Run the command that `diagnose` gives, with the two folders filled in."""
    actions = " ".join(row["action"] for row in ask("diagnose", run) if row["cause"] == "expert_imbalance")
    if not (advice := re.search(r"moescope (placement .*?--for huggingface.*?--to \w+)", actions)):
        raise SystemExit(f"diagnose advised no renumbering: {actions or 'it found no imbalance'}")
    words = shlex.split(advice[1])
    words[words.index("--model") + 1], words[words.index("--to") + 1] = str(model), str(renumbered)
    ask(*(str(run) if word in ("RUN", "SOURCE") else word for word in words))


def compare(folder: Path, repeats: int) -> bool:
    model, renumbered = folder / "model", folder / "renumbered"
    write_skewed_model(model)
    train(model, folder / "first")
    follow_the_advice(folder / "first", model, renumbered)
    runs = [(folder / f"before-{repeat}", folder / f"after-{repeat}") for repeat in range(repeats)]
    train(*(path for before, after in runs for path in (model, before, renumbered, after)))
    predicted, measured, validated = [], [], []
    print("step ms  predicted  measured  validate")
    for before, after in runs:
        (prediction,) = ask("whatif", before, "--set", f"parallel.placement={renumbered / 'placement.json'}")
        predicted.append(1 - prediction["predicted_ms"] / prediction["measured_ms"])
        measured.append(1 - step_ms(after) / step_ms(before))
        validated.append(moescope("validate", before, after).returncode == 0)
        print(
            f"{step_ms(before):7.0f} {predicted[-1]:10.1%} {measured[-1]:9.1%}  {'PASS' if validated[-1] else 'FAIL'}"
        )
    prediction_gain, gain = statistics.median(predicted), statistics.median(measured)
    print(f"The median gain is {gain:.1%} of the step, and the median prediction {prediction_gain:.1%}.")
    return all(validated) and abs(gain - prediction_gain) <= TOLERANCE * prediction_gain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--train", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train_on_this_rank(options.train)
        return
    with tempfile.TemporaryDirectory() as scratch:
        print("met" if compare(options.out or Path(scratch), options.repeats) else "MISSED")


if __name__ == "__main__":
    main()
