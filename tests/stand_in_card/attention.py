"""torch's two operators for attention over sequences laid end to end, with the checks that their kernels make."""

from itertools import pairwise

import torch
from torch.nn import functional

_MOST_SEQUENCES = 65_535  # Each takes a place along one of the short axes of the launch grid.


def flash(
    queries, keys, values, query_starts, key_starts, longest_query, longest_key, dropout, is_causal, debug_mask,
    *, scale=None, seqused_k=None,
):  # fmt: skip
    """[tokens, heads, head width]. Keys and values may have fewer heads."""
    assert not (dropout or is_causal or debug_mask)
    assert queries.dtype in (torch.float16, torch.bfloat16) and queries.shape[-1] <= 256
    if longest_query == 1 and queries.shape[1] > keys.shape[1]:  # The kernel then takes the queries as a batch.
        assert len(queries) == len(query_starts) - 1
    output = _attend(queries, keys, values, query_starts, key_starts, seqused_k, longest_query, longest_key, scale)
    return output, *torch.empty(4, 0)


def efficient(
    queries, keys, values, bias, query_starts, key_starts, longest_query, longest_key, dropout, mask_type,
    log_sums=False, *, scale=None, seqlen_k=None,
):  # fmt: skip
    """[1, tokens, heads, head width]. Keys and values have as many heads as the queries."""
    assert bias is None and not (dropout or mask_type or log_sums)
    assert len(queries) == len(keys) == 1 and queries.shape[2] == keys.shape[2]
    sequences = query_starts, key_starts, seqlen_k, longest_query, longest_key
    output = _attend(queries[0], keys[0], values[0], *sequences, scale)
    return output[None], *torch.empty(3, 0), longest_query, longest_key


def _attend(queries, keys, values, query_starts, key_starts, key_counts, longest_query, longest_key, scale):
    """With `key_counts`, the sequences' keys may overlap, leave gaps and come in any order."""
    key_counts = key_starts.diff() if key_counts is None else key_counts
    assert all(part.dtype == torch.int32 and part.is_contiguous() for part in (query_starts, key_starts, key_counts))
    assert len(query_starts) == len(key_starts) == len(key_counts) + 1 and 0 < len(key_counts) <= _MOST_SEQUENCES
    assert queries.dtype == keys.dtype == values.dtype and keys.shape == values.shape
    assert queries.shape[1] % keys.shape[1] == 0
    for heads in (queries, keys, values):
        steps = (heads.storage_offset(), *heads.stride()[:2], heads.shape[2])
        assert heads.stride(2) == 1 and not any(step * heads.itemsize % 16 for step in steps), "misaligned"

    output = torch.full(queries.shape, torch.nan, dtype=queries.dtype)  # A kernel writes only its sequences' rows.
    spans = zip(pairwise(query_starts.tolist()), key_starts[:-1].tolist(), key_counts.tolist(), strict=True)
    for (start, stop), first, count in spans:
        assert 0 <= stop - start <= longest_query and stop <= len(queries)
        assert 0 <= count <= longest_key and 0 <= first <= len(keys) - count
        if start < stop:
            parts = queries[start:stop], keys[first : first + count], values[first : first + count]
            batch = (part.transpose(0, 1)[None].float() for part in parts)
            attended = functional.scaled_dot_product_attention(*batch, scale=scale, enable_gqa=True)
            output[start:stop] = attended[0].transpose(0, 1)
    return output
