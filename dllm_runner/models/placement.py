"""Where the weights go, and in what form."""

from dataclasses import dataclass
from importlib.util import find_spec

import psutil
import torch
from torch import nn

from dllm_runner.errors import UserError
from dllm_runner.options import Options


@dataclass(frozen=True)
class Placement:
    """Of one replica. It spans several devices only under `model_parallel`."""

    devices: tuple[torch.device, ...]
    dtype: torch.dtype
    load_in_4bit: bool = False

    @property
    def dtype_name(self) -> str:
        return dtype_name(self.dtype)

    def __str__(self) -> str:
        return " + ".join(map(str, self.devices))


def choose_placements(options: Options) -> list[Placement]:
    """One for each replica on this machine."""
    devices = _choose_devices(options.device)
    if options.dtype != "auto":
        dtype = getattr(torch, options.dtype)
    else:
        dtype = torch.bfloat16 if devices[0].type == "cuda" else torch.float32
    if options.load_in_4bit and not find_spec("bitsandbytes"):
        raise UserError("load_in_4bit needs bitsandbytes. Install it with: pip install 'bitsandbytes>=0.48'")
    spans = [tuple(dict.fromkeys(devices))] if options.model_parallel else [(device,) for device in devices]
    return [Placement(span, dtype, bool(options.load_in_4bit)) for span in spans]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    # torch's own limit, when the process has one, can be tighter than the card's.
    free, total = torch.cuda.mem_get_info(device)
    allowed = min(free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))
    return int(allowed - torch.cuda.memory_allocated(device))


def spread_layers(skeleton: nn.Module, block_class: type, free: list[int]) -> dict[str, int]:
    """By module path, the index of its device. Each takes whole blocks, in proportion to its free memory."""
    from accelerate import infer_auto_device_map  # Slow to import.
    from accelerate.utils import compute_module_sizes, get_max_layer_size

    whole = [block_class.__name__]
    sizes = compute_module_sizes(skeleton)
    shares = {index: sizes[""] * room // sum(free) for index, room in enumerate(free)}
    # accelerate keeps room for the largest layer on the first device, and the last takes whatever is left.
    shares[0] += get_max_layer_size(list(skeleton.named_children()), sizes, whole)[0]
    shares[len(free) - 1] = 2 * sizes[""]
    return dict(infer_auto_device_map(skeleton, max_memory=shares, no_split_module_classes=whole))


def _choose_devices(wanted: str | None) -> list[torch.device]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if wanted is None or wanted == "auto":
        return gpus or [torch.device("cpu")]
    devices = []
    for name in (part.strip().lower() for part in wanted.split(",")):
        if name == "cpu":
            devices.append(torch.device("cpu"))
        elif name != "cuda" and not name.removeprefix("cuda:").isdigit():
            raise UserError(f"device must be cpu, cuda or cuda:N, or several of them with commas, not {wanted!r}.")
        elif not gpus:
            raise UserError(
                f"device is {wanted}, but torch {torch.__version__} sees no CUDA GPU here. "
                "Pass --device cpu, or install a CUDA build of torch on a machine with a GPU."
            )
        elif name == "cuda":
            devices += gpus
        elif (index := int(name.removeprefix("cuda:"))) < len(gpus):
            devices.append(gpus[index])
        else:
            raise UserError(f"There is no {name}: this machine has cuda:0 to cuda:{len(gpus) - 1}. Choose among those.")
    return devices
