"""Tell padding from real tokens, in every form of attention mask that transformers takes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def real_tokens(mask: Any, sequences: int, length: int, cached: int | Tensor) -> Tensor | None:
    """[sequences, length], false for padding. The mask also covers the `cached` tokens that came before."""
    if isinstance(mask, dict):  # One for each kind of layer.
        mask = mask.get("full_attention", next(iter(mask.values()), None))
    if not isinstance(mask, Tensor):
        return None
    if mask.dim() == 2:
        return mask[:, -length:] != 0
    allowed = mask[:, 0] if mask.dim() == 4 else mask
    if length == 1 and allowed.shape[-1] > 1:
        return None  # A token that is being decoded.
    # A preallocated cache has columns past the new tokens, and a sliding one has dropped its oldest.
    columns = torch.arange(length, device=mask.device)
    columns = torch.minimum(columns + cached, columns + allowed.shape[-1] - length)
    allowed = allowed.index_select(-1, columns)
    if allowed.is_floating_point():  # Added to the scores, unless it holds only 0 and 1.
        is_binary = ((allowed == 0) | (allowed == 1)).all() & (allowed == 1).any()
        allowed = torch.where(is_binary, allowed == 1, allowed > -1e3)
    return _attended(allowed.bool().expand(sequences, length, length))


def _attended(allowed: Tensor) -> Tensor:
    """The tokens that are not padding, given a [sequences, queries, keys] mask.

    No token may attend to padding. But a row with nothing to attend to gives NaN, so many masks let padding attend
    to itself, or to everything.
    """
    length = allowed.shape[-1]
    itself = allowed.diagonal(dim1=1, dim2=2)
    if length == 1:
        return itself
    others = allowed & ~torch.eye(length, dtype=torch.bool, device=allowed.device)
    sees_all = allowed.all(2)
    is_seen = (others & ~sees_all[:, :, None]).any(1)
    sees_others = others.any(2)

    is_alone = ~sees_others & ~others.any(1)
    is_unmasked = sees_all & ~is_seen & ~sees_all[:, -1:]
    # Trailing padding looks back past its neighbour, to the last real token.
    skips_previous = (sees_others & ~sees_all)[:, 1:] & ~allowed.diagonal(-1, 1, 2) & allowed.tril(-1).any(2)[:, 1:]
    is_skipped = ~is_seen & (F.pad(skips_previous, (0, 1)) | F.pad(skips_previous, (1, 0)))
    return itself & ~(is_alone | is_unmasked | is_skipped)
