"""Which devices a run uses, and the dtype that suits them."""

import torch

from dllm_runner.errors import UserError


def choose_devices(wanted: str | None) -> list[torch.device]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if wanted in (None, "auto"):
        return gpus or [torch.device("cpu")]
    assert wanted is not None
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


def choose_dtype(wanted: str, device: torch.device) -> torch.dtype:
    if wanted != "auto":
        return getattr(torch, wanted)
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
