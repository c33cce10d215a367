"""Chooses the devices for the weights, and their dtype or quantisation."""

import re
from dataclasses import dataclass
from importlib.util import find_spec

import psutil
import torch
from torch import nn

from dllm_runner.errors import UserError, did_you_mean, explain
from dllm_runner.options import EIGHT_BITS, Options
from dllm_runner.wording import flag

FIRST_WITH_BFLOAT16 = (8, 0)  # Ampere's compute capability.
_AROUND_EIGHT_BITS = {"float8": "bfloat16", "int8": "float32"}
EXPERIMENTS = ("graphs", "overlap")


@dataclass(frozen=True)
class Placement:
    """One replica's devices and dtype. It spans several devices only under `model_parallel`."""

    devices: tuple[torch.device, ...]
    dtype: torch.dtype
    load_in_4bit: bool = False
    eight_bits: str | None = None  # float8 or int8, for the linear layers. Everything else is in `dtype`.
    experimental: tuple[str, ...] = ()

    @property
    def dtype_name(self) -> str:
        return self.eight_bits or dtype_name(self.dtype)

    @property
    def merges_adaptors(self) -> bool:
        """Only in float32, since with fewer bits merging would round small updates away."""
        return self.dtype == torch.float32 and not (self.load_in_4bit or self.eight_bits)

    def __str__(self) -> str:
        return " + ".join(map(str, self.devices))


def choose_placements(options: Options) -> list[Placement]:
    """A placement for each replica on this machine."""
    devices = _choose_devices(options.device)
    capabilities = [_usable_capability(device) for device in devices if device.type == "cuda"]
    if options.dtype != "auto":
        dtype = named_dtype(options.dtype)
    elif devices[0].type == "cuda":
        # Older cards only emulate bfloat16. Should float16 overflow, the engine refuses the logits.
        dtype = torch.bfloat16 if min(capabilities) >= FIRST_WITH_BFLOAT16 else torch.float16
    else:
        dtype = torch.float32
    if options.load_in_4bit and not find_spec("bitsandbytes"):
        raise UserError("load_in_4bit needs bitsandbytes. Install it with: pip install 'bitsandbytes>=0.48'")
    spans = [tuple(dict.fromkeys(devices))] if options.model_parallel else [(device,) for device in devices]
    _check_experiments(options.experimental, devices, spans[0])
    return [
        Placement(span, dtype, bool(options.load_in_4bit), eight_bits_of(options), options.experimental)
        for span in spans
    ]


def named_dtype(name: str) -> torch.dtype:
    return getattr(torch, _AROUND_EIGHT_BITS.get(name, name))


def eight_bits_of(options: Options) -> str | None:
    if options.dtype in EIGHT_BITS and options.load_in_4bit:
        raise UserError(f"dtype {options.dtype} and load_in_4bit both quantise the weights. Keep one.")
    return options.dtype if options.dtype in EIGHT_BITS else None


def _check_experiments(names: tuple[str, ...], devices: list[torch.device], span: tuple[torch.device, ...]) -> None:
    for name in names:
        if name not in EXPERIMENTS:
            raise UserError(
                f"experimental takes {', '.join(EXPERIMENTS)}, not {name!r}.{did_you_mean(name, EXPERIMENTS)}"
            )
    if names and any(device.type != "cuda" for device in devices):
        raise UserError("experimental is for GPUs, and this run uses the CPU. Leave it out.")
    if "graphs" in names and len(span) > 1:
        raise UserError("A CUDA graph cannot span devices. Leave out model_parallel, or graphs.")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_out_of_memory(error: BaseException) -> bool:
    # On the CPU, torch raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    # torch's own limit, when the process has one, can be tighter than the card's.
    free, total = torch.cuda.mem_get_info(device)
    allowed = min(free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))
    return int(allowed - torch.cuda.memory_allocated(device))


def spread_layers(skeleton: nn.Module, block_class: type, free: list[int]) -> dict[str, int]:
    """By module path, the index of its device. Each device takes whole layers, in proportion to its free memory."""
    from accelerate import infer_auto_device_map  # Slow to import.
    from accelerate.utils import compute_module_sizes, get_max_layer_size

    whole = [block_class.__name__]
    sizes = compute_module_sizes(skeleton)
    shares = {index: sizes[""] * room // sum(free) for index, room in enumerate(free)}
    # accelerate keeps room for the largest layer on the first device, and the last takes whatever is left.
    shares[0] += get_max_layer_size(list(skeleton.named_children()), sizes, whole)[0]
    shares[len(free) - 1] = 2 * sizes[""]
    return dict(infer_auto_device_map(skeleton, max_memory=shares, no_split_module_classes=whole))


def _usable_capability(device: torch.device) -> tuple[int, int]:
    """The GPU's compute capability. Refuses a GPU that torch has no kernels for, which would fail after loading."""
    remedy = f"Install a build of torch for this card and its driver, or name other devices with {flag('device')}."
    try:
        card = torch.cuda.get_device_capability(device)
    except RuntimeError as error:
        raise UserError(f"torch {torch.__version__} cannot start {device} ({explain(error)}). {remedy}") from error
    # A binary (sm) runs on later cards of its generation, and PTX (compute) on all later ones. ROCm lists neither.
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if builds and not any(
        (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0])
        for kind, major, minor in builds
    ):
        raise UserError(
            f"{device} ({torch.cuda.get_device_name(device)}) is sm_{card[0]}{card[1]}, and torch {torch.__version__} "
            f"has kernels only for {', '.join(torch.cuda.get_arch_list())}. {remedy}"
        )
    return card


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
                f"{flag('device', 'cpu', verb='Pass')}, or install a CUDA build of torch on a machine with a GPU."
            )
        elif name == "cuda":
            devices += gpus
        elif (index := int(name.removeprefix("cuda:"))) < len(gpus):
            devices.append(gpus[index])
        else:
            raise UserError(f"There is no {name}: this machine has cuda:0 to cuda:{len(gpus) - 1}. Choose among those.")
    return devices
