"""A stand-in for CUDA graphs, and the trace of operators that it replays."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from dllm_runner.models import graphs
from tests.stand_in_card.tensors import without_python_checks

WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_consecutive", "equal", "bincount"}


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

        @without_python_checks()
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
