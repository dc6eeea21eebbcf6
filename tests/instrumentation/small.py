"""A tiny Qwen3-MoE, and reading a run back with pyarrow alone."""

import json
from collections import Counter

import pyarrow.parquet as pq
import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from moescope.instrumentation import schema

VOCAB, EXPERTS = 64, 8


def qwen(seed=0, **settings):
    torch.manual_seed(seed)
    sizes = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 16}
    sizes |= {"num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "pad_token_id": 0, "eos_token_id": 1}
    return Qwen3MoeForCausalLM(Qwen3MoeConfig(**sizes | {"initializer_range": 0.2} | settings)).train()


def text(*shape, seed=0):
    return torch.randint(3, VOCAB, shape, generator=torch.Generator().manual_seed(seed))


def rows(run, table):
    return [row for part in schema.parts(run, table) for row in pq.read_table(part).to_pylist()]


def column(run, table, name):
    return [row.get(name) for row in rows(run, table)]


def tokens_by_step(run):
    return dict(sorted({row["step"]: row["tokens"] for row in rows(run, "load")}.items()))


def loads(run, count="assignments"):
    return +Counter({(row["step"], row["layer"], row["expert"]): row[count] for row in rows(run, "load")})


def notes(run):
    return " ".join(json.loads((run / "run.json").read_text()).get("recording_notes", []))
