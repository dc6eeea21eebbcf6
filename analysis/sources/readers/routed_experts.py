"""An engine's routed experts: [tokens, layers, k] for each sequence, as a .npy file or inside a response.

vLLM's base64 holds a .npy file. SGLang's holds bare int32, so its shape has to be worked out.
"""

import base64
import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moescope.analysis.sources.readers.dump_writer import DumpWriter, wrapped_minus_one
from moescope.analysis.sources.readers.text import open_unpacked
from moescope.planning.errors import CannotAnswer, InputError


class _Response(NamedTuple):
    file: Path
    ids: np.ndarray
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


def read_routed_experts(files: Sequence[Path], writer: DumpWriter) -> None:
    # One short sequence cannot show whether 255 is an expert, or what k is, so all of them decide it together.
    byte_values, has_prompts = np.zeros(256, bool), True
    bare: list[_Response] = []
    for response in _responses(files):
        if response.ids.dtype == np.uint8:
            byte_values[response.ids.ravel()] = True
        if response.ids.ndim == 1 and sum(kept.ids.size for kept in bare) < 1 << 20:
            bare.append(response)
        has_prompts &= response.prompt_tokens is not None
    known_experts = 255 if wrapped_minus_one(np.flatnonzero(byte_values).astype(np.uint8)).any() else 256

    shape, unfilled_rows, kept_rows = _bare_shape(bare) if bare else None, 0, 0
    for sample, (file, array, prompt_tokens, _) in enumerate(_responses(files)):
        shape = shape or array.shape[1:]
        if array.ndim == 1 and not array.size % (shape[0] * shape[1]):
            array = array.reshape(-1, *shape)
        if array.shape[1:] != shape:
            raise InputError(f"{file} does not fit (layers, k) = {shape}, as the rest do. Ask about each model alone.")
        filled = ~(wrapped_minus_one(array, known_experts) | (array < 0)).any(2)  # [tokens, layers]
        sequence = {"sample": sample} | ({"prompt_tokens": prompt_tokens or 0} if has_prompts else {})
        # The rows of a dense layer are left as zeros. With k = 1, a collapse onto expert 0 looks the same.
        for layer in np.flatnonzero(array.any((0, 2))).tolist():
            positions = np.flatnonzero(filled[:, layer])
            ids = array[positions, layer].astype(np.int64)
            writer.add_tokens(file, ids, layer=layer, position=positions, **sequence)
            kept_rows += len(positions)
            unfilled_rows += len(array) - len(positions) if len(positions) else 0
    if not kept_rows:
        raise CannotAnswer(
            f"{files[0]}: nothing was recorded, as its rows hold only 0 or -1. "
            "Start the engine with --enable-return-routed-experts, and send the requests again."
        )
    if unfilled_rows:
        writer.notes.append(f"Left out the rows that no router can give, as they hold a -1: {unfilled_rows:,}.")


def _bare_shape(responses: list[_Response]) -> tuple[int, int]:
    """Layers and k. A token's row holds both, and k is the longest stretch of it in which no id ever repeats."""
    file, ids = responses[0].file, np.concatenate([response.ids for response in responses])
    widths = Counter(
        response.ids.size // tokens
        for unrouted in (1, 0)  # The last token is sampled, and as a rule never routed.
        for response in responses
        if (tokens := (response.prompt_tokens or 0) + (response.completion_tokens or 0) - unrouted) > 0
        and response.ids.size % tokens == 0
    )
    # Counts that are of something else divide a few responses by chance.
    width, agreeing = next(iter(widths.most_common(1)), (1, 0))
    if 2 * agreeing <= len(responses) or any(response.ids.size % width for response in responses):
        raise InputError(
            f"{file}: its routed_experts do not divide by its prompt_tokens and completion_tokens, which give their "
            "shape. Save whole responses, or each array as a .npy of [tokens, layers, k]."
        )

    def fits(k: int) -> bool:
        rows = np.sort(ids.reshape(-1, k))
        return bool(((np.diff(rows) > 0).all(1) | (rows[:, -1] <= 0)).all())

    k = next(k for k in range(min(width, 64), 0, -1) if width % k == 0 and fits(k))
    # Two layers of half that k would have shared an expert about this often.
    if k > 2 and ids.size * k / 4 / (ids.max() + 1) < 5:
        raise CannotAnswer(f"{file} holds too few tokens to tell layers from choices. Give more responses.")
    return width // k, k


def _responses(files: Sequence[Path]) -> Iterator[_Response]:
    for file in files:
        try:
            with open_unpacked(file) as stream:
                content = stream.read()
            if content.startswith(b"\x93NUMPY"):
                found = [_Response(file, _array(content))]
            else:
                found = [response for value in _json_values(content) for response in _within(file, value, {})]
        except Exception as error:  # gzip, base64, JSON and numpy's header parser raise a dozen kinds between them.
            raise InputError(f"{file} cannot be read as routed experts: {error}. Save it again.") from None
        yield from (response for response in found if response.ids.size)


def _json_values(content: bytes) -> list[Any]:
    """One value, or one for each line."""
    try:
        return [json.loads(content)]
    except json.JSONDecodeError:
        return [json.loads(line) for line in content.splitlines() if line.strip()]


def _within(file: Path, value: Any, usage: dict[str, Any]) -> Iterator[_Response]:
    """The counts of tokens stand beside `routed_experts`, or under `usage` further out."""
    is_dict = isinstance(value, dict)
    if is_dict:
        usage = usage | (value.get("usage") or {}) | value
        if routed := value.get("routed_experts"):
            counts = (usage.get(name) and int(usage[name]) for name in ("prompt_tokens", "completion_tokens"))
            yield _Response(file, _array(base64.b64decode(routed) if isinstance(routed, str) else routed), *counts)
    parts = [part for key, part in value.items() if key != "routed_experts"] if is_dict else value
    found = [response for part in parts if isinstance(part, dict | list) for response in _within(file, part, usage)]
    is_shared = is_dict and value.get("usage") and len(found) > 1 and all(each[2:] == found[0][2:] for each in found)
    yield from _with_own_counts(found) if is_shared else found


def _with_own_counts(choices: list[_Response]) -> list[_Response]:
    """A response's `usage` counts the prompt once, and the completions of all its choices together."""
    prompt, completions = choices[0].prompt_tokens or 0, choices[0].completion_tokens or 0
    width = sum(choice.ids.size for choice in choices) / max(len(choices) * (prompt - 1) + completions, 1)
    if not (width and width.is_integer()):
        return choices
    return [choice._replace(completion_tokens=choice.ids.size // int(width) + 1 - prompt) for choice in choices]


def _array(data: bytes | list[Any]) -> np.ndarray:
    if isinstance(data, bytes) and not data.startswith(b"\x93NUMPY"):
        return np.frombuffer(data, "<i4")
    array = np.load(io.BytesIO(data), allow_pickle=False) if isinstance(data, bytes) else np.array(data)
    if array.ndim != 3 or array.dtype.kind not in "iu":
        raise ValueError(f"it holds {array.dtype} {array.shape}, and not integers as [tokens, layers, k]")
    return array
