"""A stand-in for CUDA graphs, and a trace of the operators that run."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from dllm_runner.models import graphs

WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_consecutive", "equal", "bincount"}


class Recorder:
    """Like a graph, a replay repeats the work on the same tensors, and with the same sizes."""

    count = 0

    def __init__(self, _):
        pass

    def record(self, work):
        Recorder.count += 1
        with Operations() as seen:
            output = work()
        assert not seen.waits
        return graphs.Recording(lambda: output.copy_(work()), output)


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
