"""python -m tests.instrumentation.trainer_ranks FOLDER CASE..., under torchrun: transformers' and TRL's real trainers.

What each trainer itself logged goes to FOLDER/CASE-RANK.json.
"""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Trainer, TrainerCallback, TrainingArguments

from moescope.instrumentation import attach
from tests.instrumentation.small import VOCAB, qwen, text

SAVE_S, EVAL_S, LOAD_S = 0.5, 0.3, 0.05
COMMON = {"use_cpu": True, "bf16": False, "report_to": "none", "logging_steps": 1, "disable_tqdm": True}
COMMON |= {"max_steps": 4, "save_strategy": "no", "learning_rate": 1e-2, "max_grad_norm": 0.1}


class Witness(TrainerCallback):
    """The end of each step, and the tokens that the model was trained on in it."""

    def __init__(self, model):
        self.ends, self.tokens, self._count = {}, {}, 0
        model.model.register_forward_pre_hook(self._on_pass, with_kwargs=True)

    def _on_pass(self, module, args, kwargs):
        if module.training and torch.is_grad_enabled():
            mask = kwargs.get("attention_mask")
            self._count += kwargs["input_ids"].numel() if mask is None else int(mask.sum())

    def on_step_end(self, args, state, control, **_):
        self.ends[state.global_step], self.tokens[state.global_step], self._count = time.time(), self._count, 0


class Sequences(torch.utils.data.Dataset):
    def __init__(self, count, seconds):
        self._count, self._seconds = count, seconds

    def __len__(self):
        return self._count

    def __getitem__(self, index):
        time.sleep(self._seconds)
        tokens, mask = text(12, seed=index), torch.arange(12) < 3 + index % 10
        return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


class SlowToSave(Trainer):
    def _save_rng_state(self, folder):
        time.sleep(SAVE_S)
        super()._save_rng_state(folder)


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB)}, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1", unk_token="w2")


def words(count, seed):
    return " ".join(f"w{token}" for token in text(count, seed=seed).tolist())


def build(case, folder):
    output, model = str(folder / f"{case}-output"), qwen()
    match case:
        case "trainer" | "deepspeed-trainer":
            settings = COMMON | {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 3}
            if case == "deepspeed-trainer":
                zero = {"stage": 2, "reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
                automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
                settings = COMMON | {"deepspeed": dict.fromkeys(automatic, "auto") | {"zero_optimization": zero}}
            args = TrainingArguments(output, per_device_train_batch_size=2, gradient_accumulation_steps=2, **settings)
            return SlowToSave(model, args, train_dataset=Sequences(40, LOAD_S), eval_dataset=Sequences(2, EVAL_S))
        case "sft" | "sft-model":
            from datasets import Dataset
            from trl import SFTConfig, SFTTrainer

            data = [{"prompt": words(4, n) + " ", "completion": words(2 + 9 * (n % 3), -n)} for n in range(32)]
            args = SFTConfig(
                output, per_device_train_batch_size=1, gradient_accumulation_steps=3, router_aux_loss_coef=0.0, **COMMON
            )
            return SFTTrainer(model, args, train_dataset=Dataset.from_list(data), processing_class=tokenizer())
        case "grpo":
            from datasets import Dataset
            from trl import GRPOConfig, GRPOTrainer

            data = Dataset.from_list([{"prompt": words(3 + n % 4, n)} for n in range(16)])
            args = GRPOConfig(
                output, per_device_train_batch_size=4, num_generations=2, max_completion_length=12, **COMMON
            )

            def reward(completions, **_):
                return [float(len(completion) % 7) for completion in completions]

            return GRPOTrainer(model, reward, args, data, processing_class=tokenizer())


def train_with_deepspeed(run):
    """Its engine in a loop of the user's, with accumulation, and resumed at step 10."""
    import deepspeed

    model = qwen()
    witness, log = Witness(model), []
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, "gradient_clipping": 0.1}
    config["zero_optimization"] = {"stage": 1, "reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    engine.global_steps = 10
    with attach(model, run):
        for step in range(11, 15):
            losses = torch.zeros(2)
            for microbatch in range(2):
                tokens = text(2, 8, seed=100 * step + 10 * microbatch + dist.get_rank())
                engine.backward(loss := engine(input_ids=tokens, labels=tokens).loss)
                engine.step()
                losses[microbatch] = loss.item()
            witness.on_step_end(None, type("State", (), {"global_step": engine.global_steps}), None)
            dist.all_reduce(losses)
            log.append(
                {"step": step, "loss": losses.sum().item() / 4, "grad_norm": float(engine.get_global_grad_norm())}
            )
    return {"log": log, "ends": witness.ends, "tokens": witness.tokens}


def train(case, folder, resume=None):
    trainer = build(case, folder)
    trainer.add_callback(witness := Witness(trainer.model))
    with attach(trainer.model if case == "sft-model" else trainer, folder / case):
        trainer.train(resume)
    return {"log": trainer.state.log_history, "ends": witness.ends, "tokens": witness.tokens}


def main(folder, cases):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    if any("deepspeed" in case for case in cases):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would need a compiler.
    for case in cases:
        seen = train_with_deepspeed(folder / case) if case == "deepspeed" else train(case, folder)
        if case == "trainer":  # As a job that is queued again.
            again = train(case, folder, str(folder / "trainer-output/checkpoint-2"))
            seen = {"log": again["log"]} | {name: seen[name] | again[name] for name in ("ends", "tokens")}
        (folder / f"{case}-{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
