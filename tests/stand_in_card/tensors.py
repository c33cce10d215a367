"""Tensors that claim to be on a card. The claim is a tag on their storage, so every view shares it."""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
_AMPERE, _ADA = (8, 0), (8, 9)
_SIXTEEN_BITS = (torch.float16, torch.bfloat16)
_MOVES = {"to", "cpu", "cuda", "type_as"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_MIXES_DEVICES = {"copy_", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type", "__set__"}
_UNINITIALISED = {"empty", "new_empty", "empty_like"}
_DRAWS = ("rand", "multinomial", "exponential_", "uniform_", "normal", "bernoulli")
# These give the host a number, or have a result whose shape depends on the values.
_WAITS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal", "allclose"),
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
}


@contextmanager
def without_python_checks():
    with torch._C.DisableTorchFunction():
        yield


def card_of(tensor):
    """None for a tensor that claims no card."""
    with torch._C.DisableTorchFunction():
        return None if tensor.is_mkldnn else getattr(tensor.untyped_storage(), "card", None)


def tensors_in(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def _put(result, card):
    if card:
        for tensor in tensors_in(result):
            tensor.untyped_storage().card = card
    return result


class Generator(torch.Generator):
    """It draws the CPU's numbers, whichever device it claims."""

    def __new__(cls, device=CPU):
        return super().__new__(cls)

    def __init__(self, device=CPU):
        self._claimed = torch.device(device)

    @property
    def device(self):
        return self._claimed


class OnCards(TorchFunctionMode):
    """Sees every call of torch in its thread, and passes it on for the CPU."""

    def __init__(self, machine):
        super().__init__()
        self._machine = machine

    def __torch_function__(self, function, _, arguments=(), named=None):
        name, named = getattr(function, "__name__", ""), dict(named or {})
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in ("device", "is_cuda", "is_cpu") and (card := card_of(arguments[0])):
                return {"device": card, "is_cuda": True, "is_cpu": False}[attribute]
            return function(*arguments)
        if name == "get_device" and (card := card_of(arguments[0])):
            return card.index
        if name in _MOVES:
            return self._move(name, arguments[0], arguments[1:], named)
        if name == "pin_memory":
            return arguments[0].clone()
        if name in ("device", "_parse_to"):
            return function(*map(_spelt_out, arguments[:1]), *arguments[1:], **named)
        if name in _MIXES_DEVICES:
            if name == "copy_" and torch.is_tensor(arguments[1]):
                is_queued = named.get("non_blocking", any(arguments[2:]))
                self._note_copy(card_of(arguments[1]), card_of(arguments[0]), is_queued)
            return function(*arguments, **named)
        return self._compute(name.removesuffix(".default"), function, arguments, named)

    def _move(self, name, tensor, arguments, named):
        must_copy, layout = named.pop("copy", False), named.pop("memory_format", torch.preserve_format)
        if name == "cpu":
            device, dtype, is_queued = CPU, None, False
        elif name == "cuda":
            device, dtype, is_queued = (*arguments, named.get("device", "cuda"))[0], None, named.get("non_blocking")
        elif arguments and torch.is_tensor(other := arguments[0]):
            device, dtype, is_queued = card_of(other) or other.device, other.dtype, named.get("non_blocking")
        else:
            named = {key: _spelt_out(value) for key, value in named.items()}
            device, dtype, is_queued, _ = torch._C._nn._parse_to(*map(_spelt_out, arguments), **named)
        here = card_of(tensor)
        there = here if device is None else self._machine.card(device)
        self._note_copy(here, there, is_queued)
        real = CPU if there else device
        return _put(Tensor.to(tensor, real, dtype, copy=must_copy or here != there, memory_format=layout), there)

    def _note_copy(self, source, target, is_queued):
        if bool(source) != bool(target) and not is_queued:
            self._machine.wait("download" if source else "upload")

    def _compute(self, name, function, arguments, named):
        operands = list(tensors_in([arguments, list(named.values())]))
        if name in _INDEXING and card_of(arguments[0]):
            operands = self._checked_indexing(name, *arguments)
        # A card's operators also take a single number that is on the host.
        places = {card_of(tensor) or (tensor.ndim and CPU) for tensor in operands if not tensor.is_meta} - {0}
        if len(places) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device in {name}, but found {places}.")
        card = next(filter(None, map(card_of, operands)), None)
        if card:
            self._check_readable(name, arguments, named)
        named.pop("pin_memory", None)
        if named.get("device") is not None:
            source, card = card, self._machine.card(named["device"])
            named["device"] = CPU if card else named["device"]
            if name in ("tensor", "as_tensor", "asarray", "new_tensor") and card != source:
                self._note_copy(source, card, is_queued=False)
                return _put(function(*arguments, **named).clone(), card)
        if (generator := named.get("generator")) and self._machine.card(generator.device) != card:
            raise RuntimeError(f"Expected a generator on {card or CPU}, but found one on {generator.device}.")
        if not card:
            return function(*arguments, **named)

        if name.startswith(_DRAWS) and not generator:
            named["generator"] = self._machine.generators[card.index]
        self._check_kernel(name, arguments, named)
        if name in ("mm", "bmm", "addmm") and (dtype := named.pop("out_dtype", None)):
            return _put(function(*(factor.float() for factor in arguments), **named).to(dtype), card)
        result = function(*arguments, **named)
        if name in _UNINITIALISED and result.is_floating_point():
            result.fill_(torch.nan)  # A card's allocator hands back whatever was there.
        return _put(result, card)

    def _checked_indexing(self, name, tensor, index, *rest):
        """The operands that must be on the tensor's card. An index may come from the host, at the price of a wait."""
        parts = index if isinstance(index, tuple) else (index,)
        indices = list(tensors_in(parts))
        from_host = any(isinstance(part, list | range) or type(part).__name__ == "ndarray" for part in parts)
        from_host |= any(part.ndim and not card_of(part) for part in indices)
        must_be_read = any(card_of(part) and (part.dtype == torch.bool or not part.ndim) for part in indices)
        # One number is copied to one element, where it would fill a larger part.
        is_element = len(parts) == tensor.ndim and all(isinstance(part, int) for part in parts)
        if from_host or must_be_read or (name == "__setitem__" and is_element and not torch.is_tensor(rest[0])):
            self._machine.wait("index")
        if name == "__setitem__" and not indices and torch.is_tensor(rest[0]):  # It is a copy, from any device.
            self._note_copy(card_of(rest[0]), card_of(tensor), is_queued=False)
            return [tensor]
        return [tensor, *filter(card_of, indices), *tensors_in(rest)]

    def _check_readable(self, name, arguments, named):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda tensor to numpy. Use Tensor.cpu() to copy it to host memory first.")
        counts_repeats = name == "repeat_interleave" and torch.is_tensor(arguments[-1]) and len(arguments) > 1
        if (
            name in _WAITS
            or (name == "where" and len(arguments) == 1)
            or (counts_repeats and "output_size" not in named)
        ):
            self._machine.wait(name)

    def _check_kernel(self, name, arguments, named):
        """What depends on the kind of card."""
        machine = self._machine
        machine.calls[name] += 1
        is_hopper_or_later = machine.capability[0] in (9, 10)
        if name == "scaled_dot_product_attention":
            queries, keys = arguments[:2] or (named["query"], named["key"])
            if is_hopper_or_later and queries.dtype in _SIXTEEN_BITS and torch.backends.cuda.cudnn_sdp_enabled():
                machine.planned_shapes.add((*queries.shape, keys.shape[-2]))
        elif name == "_grouped_mm" and not (is_hopper_or_later and arguments[0].dtype == torch.bfloat16):
            machine.wait("_grouped_mm")  # It copies the offsets to the host, and loops over the groups.
        elif name == "_flash_attention_forward":
            assert machine.capability >= _AMPERE, "FlashAttention only supports Ampere GPUs or newer."
        elif name == "_efficient_attention_forward":
            assert machine.capability >= _AMPERE or arguments[0].dtype != torch.bfloat16, "no kernel found to launch"
        elif name == "_scaled_mm" and machine.capability < _ADA:
            raise RuntimeError("torch._scaled_mm is only supported on CUDA devices with compute capability >= 8.9.")
        elif name in ("mm", "bmm", "addmm") and (dtype := named.get("out_dtype")):
            first, second = (factor.dtype for factor in arguments[-2:])
            assert first == second and (dtype == first or (dtype == torch.float32 and first in _SIXTEEN_BITS))
            assert machine.capability >= _AMPERE or (first, dtype) != (torch.bfloat16, torch.float32)


def _spelt_out(device):
    """A bare number names an accelerator, and a build of torch for the CPU knows of none."""
    return f"cuda:{device}" if type(device) is int else device
