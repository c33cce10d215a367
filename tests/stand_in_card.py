"""What the GPU's own paths call, done on the CPU as torch documents it. That proves our side of each call."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from dllm_runner.models import graphs

WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_consecutive", "equal", "bincount"}


def varlen(queries, keys, values, _, query_starts, key_starts, longest_query, longest_key, *rest, seqlen_k, **__):
    assert query_starts.dtype == key_starts.dtype == seqlen_k.dtype == torch.int32
    assert len(query_starts) == len(key_starts) == len(seqlen_k) + 1
    assert queries.shape[2:] == keys.shape[2:] and len(queries) == 1 and not any(rest)
    output, bounds = torch.full_like(queries, torch.nan), query_starts.tolist()
    for start, stop, first, count in zip(bounds, bounds[1:], key_starts.tolist(), seqlen_k.tolist(), strict=False):
        assert stop - start <= longest_query and count <= longest_key
        if start < stop:
            parts = queries[:, start:stop], keys[:, first : first + count], values[:, first : first + count]
            attended = functional.scaled_dot_product_attention(*(part.transpose(1, 2) for part in parts))
            output[:, start:stop] = attended.transpose(1, 2)
    return output, *torch.empty(3, 0), longest_query, longest_key


class Recorder:
    """Like a graph, it repeats the operations that it saw, on the same tensors and with the same numbers."""

    count = 0

    def __init__(self, _):
        pass

    def record(self, work):
        Recorder.count += 1
        work()
        with Operations() as seen:
            output = work()
        assert not seen.waits

        def replay():
            made = {}
            for operation, arguments, results in seen.calls:
                positional, named = tree_map(lambda item, made=made: made.get(id(item), item), arguments)
                again = tree_flatten(operation(*positional, **named))[0]
                made |= {id(old): new for old, new in zip(results, again, strict=True) if torch.is_tensor(old)}
            output.copy_(made[id(output)])

        return graphs.Recording(replay, output)


class Operations(TorchDispatchMode):
    """Every operation, and those that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.calls, self.waits = [], []

    def __torch_dispatch__(self, operation, _, arguments=(), named=None):
        results, name = operation(*arguments, **named or {}), operation.overloadpacket.__name__
        self.calls.append((operation, (arguments, named or {}), tree_flatten(results)[0]))
        indices = arguments[1] if name in ("index", "index_put", "index_put_") else ()
        if name in WAITS or any(index is not None and index.dtype == torch.bool for index in indices):
            self.waits.append(name)
        return results


@contextmanager
def standing_in():
    with torch.library._scoped_library("aten", "IMPL") as library, patch.object(graphs, "Recorder", Recorder):
        library.impl("_efficient_attention_forward", varlen, "CPU")
        yield
