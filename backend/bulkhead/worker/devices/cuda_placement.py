"""Which GPU a rank takes, and what torch's NCCL group is told before it forms."""

import os
from collections.abc import MutableMapping
from importlib.util import find_spec

import torch

from bulkhead.errors import Unavailable, Unsupported
from bulkhead.ipc.messages import RankInfo

_NCCL_FIXED = {
    # A failed collective ends the rank at once. Aborting the communicator first can hang.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
    # It would make the host wait for each collective, and take the watchdog away.
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    # Turned off, the watchdog swallows timeouts along with device errors.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "1",
}
_NCCL_DEFAULTS = {
    # The watchdog sleeps four times this before it acts: a minute, left alone.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
    # The incident report has the flight recorder, so no file need be left in the home folder.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}


def configure_nccl(environment: MutableMapping[str, str]) -> None:
    environment.update(_NCCL_FIXED)
    for name, value in _NCCL_DEFAULTS.items():
        environment.setdefault(name, value)


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def require_triton() -> None:
    if find_spec("triton") is None:
        raise Unsupported("the CUDA kernels need the Triton compiler; run pip install triton")


def count_gpus() -> int:
    if torch.version.cuda is None:
        raise Unsupported(
            f"torch {torch.__version__} was built without CUDA; install a CUDA build, or set device to cpu"
        )
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def check_spares(spares: tuple[int, ...], visible: int) -> None:
    if max(spares) >= visible:
        raise Unavailable(f"spare_gpus has {max(spares)}, and this host shows {visible} GPUs; count from 0")


def choose_gpu(device: str, rank_info: RankInfo, visible: int) -> int:
    """A host's ranks take consecutive GPUs, from the one that `device` names."""
    first = 0 if rank_info.gpus else int(device.partition(":")[2] or 0)
    if first + rank_info.local_ranks <= visible:
        return first + rank_info.local_rank
    limit = os.environ.get("CUDA_VISIBLE_DEVICES")
    needed = "a GPU" if rank_info.local_ranks == 1 else f"{rank_info.local_ranks} GPUs"
    if not visible:
        advice = "check the driver with nvidia-smi and that the container has GPUs, or set device to cpu"
    elif rank_info.local_ranks <= visible:
        advice = f"set device to cuda:{visible - rank_info.local_ranks} or lower"
    else:
        advice = "lower tensor_parallel_size, or make more GPUs visible"
    needed += f" from cuda:{first} on" if first else ""
    shown = f"{visible}" if limit is None else f"{visible} under CUDA_VISIBLE_DEVICES={limit!r}"
    raise Unavailable(f"too few GPUs: the model needs {needed}, and this host shows {shown}; {advice}")
