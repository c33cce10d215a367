"""A machine with stand-in cards: what `torch.cuda` says of it, and what it has seen."""

import sys
import threading
import traceback
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import huggingface_hub.constants
import torch

import dllm_runner
from dllm_runner.engine.replicas import spawning
from dllm_runner.models import graphs
from tests import tiny
from tests.stand_in_card import attention
from tests.stand_in_card.graphs import Recorder
from tests.stand_in_card.tensors import Generator, OnCards

T4, A100, H100 = (7, 5), (8, 0), (9, 0)
_PACKAGE = Path(dllm_runner.__file__).parent
_running = []


class Machine:
    def __init__(self, count, capability, free_bytes):
        self.capability, self._free_bytes = capability, free_bytes
        self.generators = tuple(Generator(f"cuda:{index}") for index in range(count))
        self.waits = Counter()  # By the line of our package that made the host wait, and the cause.
        self.calls = Counter()  # By name, the functions of torch that ran on a card.
        self.planned_shapes = set()  # Those of attention, for each of which cuDNN would build a plan.
        self._thread = threading.local()

    def current_device(self):
        return getattr(self._thread, "current", 0)

    def card(self, device):
        """The card that a device means in this thread. None for another kind of device."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return None
        if (index := self.current_device() if device.index is None else device.index) >= len(self.generators):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return torch.device("cuda", index)

    def wait(self, cause):
        places = ((Path(frame.f_code.co_filename), line) for frame, line in traceback.walk_stack(sys._getframe()))
        ours = (f"{path.relative_to(_PACKAGE)}:{line}" for path, line in places if path.is_relative_to(_PACKAGE))
        self.waits[f"{next(ours, 'outside')} {cause}"] += 1

    def has_flash(self, parameters, debug=False):
        return self.capability >= A100 and parameters.query.dtype in (torch.float16, torch.bfloat16)

    def cuda_functions(self):
        def always(value):
            return lambda *_, **__: value

        def exchange_device(index):
            before = self.current_device()
            self._thread.current = before if index < 0 else self.card(index).index
            return -1 if index < 0 else before

        def synchronize(*_):
            self.wait("synchronize")

        def generator_of(device):
            return self.generators[self.card(device).index]

        (major, minor), free, total = self.capability, self._free_bytes, max(self._free_bytes, 16 * 2**30)
        properties = SimpleNamespace(name="Stand-in", major=major, minor=minor, total_memory=total)
        vars(properties).update(memory_clock_rate=2_600_000, memory_bus_width=5120, multi_processor_count=132)
        properties.shared_memory_per_multiprocessor = 100 * 2**10
        return {
            "device_count": always(len(self.generators)),
            "get_device_capability": always(self.capability),
            "get_device_name": always(properties.name),
            "get_device_properties": always(properties),
            "get_arch_list": always([f"sm_{major}{minor}"]),
            "mem_get_info": always((free, total)),
            "get_per_process_memory_fraction": always(1.0),
            **dict.fromkeys(("memory_reserved", "memory_allocated", "max_memory_allocated"), always(0)),
            **dict.fromkeys(("_lazy_init", "empty_cache", "reset_peak_memory_stats", "current_stream"), always(None)),
            "is_current_stream_capturing": always(False),
            "current_device": self.current_device,
            "set_device": lambda device: exchange_device(self.card(device).index),
            "_exchange_device": exchange_device,
            "_maybe_exchange_device": exchange_device,
            "synchronize": synchronize,
            "Event": always(SimpleNamespace(record=always(None), synchronize=synchronize)),
            "default_generators": self.generators,
            "get_rng_state": lambda device="cuda": generator_of(device).get_state(),
            "set_rng_state": lambda state, device="cuda": generator_of(device).set_state(state),
        }


@contextmanager
def standing_in():
    """Only the attention operators and the graphs, which then work on tensors that claim no card."""
    with torch.library._scoped_library("aten", "IMPL") as library, patch.object(graphs, "Recorder", Recorder):
        library.impl("_flash_attention_forward", attention.flash, "CPU")
        library.impl("_efficient_attention_forward", attention.efficient, "CPU")
        yield


@contextmanager
def cards(count=1, capability=H100, free_bytes=60 * 2**30):
    """Holds in this thread, and in those that start meanwhile. The Hub is offline, so that a download fails."""
    machine, start_thread = Machine(count, capability, free_bytes), threading.Thread._bootstrap_inner

    def start_on_cards(thread):
        with OnCards(machine):
            start_thread(thread)

    with ExitStack() as stack:
        _forget_cards()
        stack.callback(_forget_cards)
        _running.append(machine)
        stack.callback(_running.pop)
        for part in (
            standing_in(),
            patch.multiple(torch.cuda, **machine.cuda_functions()),
            patch.object(torch.backends.cuda, "can_use_flash_attention", machine.has_flash),
            patch.object(torch, "Generator", Generator),
            patch.object(threading.Thread, "_bootstrap_inner", start_on_cards),
            patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True),
            patch.object(tiny, "load", tiny.cache(tiny.load.__wrapped__)),
            OnCards(machine),
        ):
            stack.enter_context(part)
        yield machine


_for_this_process = ExitStack()


def start_on_two_cards(*arguments, start=spawning.start_replica):
    """In place of `spawning.start_replica`, since a new process knows nothing of the stand-in."""
    _for_this_process.enter_context(cards(2))
    start(*arguments)


def _forget_cards():
    """What our code has remembered about cuda:0 is not true of the next machine's."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("dllm_runner.models.", "dllm_runner.diffusion.", "dllm_runner.engine.")):
            for value in vars(module).values():
                if getattr(value, "__module__", None) == name and hasattr(value, "cache_clear"):
                    value.cache_clear()


@contextmanager
def counting_waits():
    """Afterwards, the counter has the host's waits by their place: for the stand-in card, or else for the real one."""
    waits = Counter()
    if _running:
        before = _running[-1].waits.copy()
        yield waits
        waits.update(_running[-1].waits - before)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits.update(f"{item.filename}:{item.lineno}" for item in caught if "called a synchronizing" in str(item.message))
