"""A file for each model family: its config fields, shapes, FLOPs and Hugging Face names. None imports torch."""

from dataclasses import fields
from typing import Any

from moescope.planning.architecture import Architecture, key_error, unread_by
from moescope.planning.errors import InputError
from moescope.planning.families.deepseek_v2 import DeepSeekV2
from moescope.planning.families.deepseek_v3 import DeepSeekV3
from moescope.planning.families.gpt_oss import GptOss
from moescope.planning.families.granite_moe import GraniteMoe
from moescope.planning.families.mixtral import Mixtral
from moescope.planning.families.qwen3_5_moe import Qwen35Moe
from moescope.planning.families.qwen3_moe import Qwen3Dense, Qwen3Moe

FAMILIES: tuple[type[Architecture], ...] = (
    Qwen3Moe,
    Qwen35Moe,
    DeepSeekV2,
    DeepSeekV3,
    GptOss,
    GraniteMoe,
    Mixtral,
    Qwen3Dense,
)


def choose_family(table: dict[str, Any]) -> tuple[type[Architecture], dict[str, Any]]:
    """The class that a `[model]` table describes, and the keys to build it from.

    Another family's key is left out if it has its default, since older runs store every family's keys.
    """
    names = ", ".join(family.family for family in FAMILIES)
    if "family" not in table:
        raise InputError(
            f'model.family is not set. Use one of {names}, or begin the file with a preset, `preset = "NAME"`.'
        )
    chosen = next((family for family in FAMILIES if family.family == str(table["family"]).lower()), None)
    if chosen is None:
        raise key_error("family", table["family"], f"must be one of {names}")
    family_keys = {field.name for field in fields(chosen)}
    foreign = {key.name: key.default for family in FAMILIES for key in fields(family) if key.name not in family_keys}
    for key in foreign.keys() & table.keys():
        if table[key] != foreign[key]:
            raise key_error(key, table[key], unread_by(chosen.family))
    return chosen, {key: value for key, value in table.items() if key not in foreign} | {"family": chosen.family}
