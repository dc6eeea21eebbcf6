"""vLLM's routed experts: a [tokens, layers, k] array per sequence, as a .npy file or in base64 inside a response."""

import base64
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from moescope.analysis.sources.readers.dump_writer import DumpWriter, wrapped_minus_one
from moescope.analysis.sources.readers.text import open_unpacked
from moescope.planning.errors import CannotAnswer, InputError

_IN_RESPONSE = re.compile(rb'"routed_experts"\s*:\s*"([^"]+)"')


def read_routed_experts(files: Sequence[Path], writer: DumpWriter) -> None:
    # One short sequence cannot show whether 255 is an expert, so all of them decide it together.
    byte_values = np.zeros(256, bool)
    for _, array in _arrays(files):
        if array.dtype == np.uint8:
            byte_values[array.ravel()] = True
    seen = np.flatnonzero(byte_values).astype(np.uint8)
    known_experts = 255 if wrapped_minus_one(seen).any() else 256

    shape, unfilled_rows, kept_rows = None, 0, 0
    for sample, (file, array) in enumerate(_arrays(files)):
        shape = shape or array.shape[1:]
        if array.shape[1:] != shape:
            raise InputError(
                f"{file} has (layers, k) = {array.shape[1:]}, and the arrays before it {shape}, so they are not of "
                "one model. Ask about each alone."
            )
        filled = ~(wrapped_minus_one(array, known_experts) | (array < 0)).any(2)  # [tokens, layers]
        for layer in range(shape[0]):
            expert_ids = array[:, layer]
            # vLLM leaves the rows of a dense layer as zeros. With k = 1, a collapse onto expert 0 looks the same.
            if not expert_ids.any():
                continue
            positions = np.flatnonzero(filled[:, layer])
            writer.add_tokens(
                file, expert_ids[positions].astype(np.int64), layer=layer, sample=sample, position=positions
            )
            kept_rows += len(positions)
            unfilled_rows += len(array) - len(positions)
    if not kept_rows:
        raise CannotAnswer(
            f"{files[0]}: nothing was recorded, as its rows hold only 0 or -1. "
            "Start vLLM with enable_return_routed_experts, and send the requests again."
        )
    if unfilled_rows:
        writer.notes.append(
            f"Left out {unfilled_rows:,} row(s) that no router can give: they hold -1, or a -1 wrapped to 255 or 65535."
        )


def _arrays(files: Sequence[Path]) -> Iterator[tuple[Path, np.ndarray]]:
    for file in files:
        try:
            with open_unpacked(file) as stream:
                content = stream.read()
            is_array = content.startswith(b"\x93NUMPY")
            packed = [content] if is_array else (base64.b64decode(found[1]) for found in _IN_RESPONSE.finditer(content))
            arrays = [np.lib.format.read_array(io.BytesIO(data), allow_pickle=False) for data in packed]
        except Exception as error:  # gzip, base64 and numpy's header parser raise a dozen kinds between them.
            raise InputError(f"{file} cannot be read as routed experts: {error}. Save it again.") from None
        for array in arrays:
            if array.ndim != 3 or array.dtype.kind not in "iu":
                raise InputError(f"{file} holds {array.dtype} {array.shape}. Give integers as [tokens, layers, k].")
            yield file, array
