"""Device validation and capabilities, and asynchronous transfers to and from a GPU."""

import re
import socket
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ray_persona.errors import InputError

POSTS_PER_CHUNK = {"cpu": 1 << 17, "cuda": 1 << 14}


def require_device(device: str) -> None:
    """Raise InputError unless torch can run a kernel on `device` in this process.

    For a CUDA device this creates a context, which holds GPU memory until the process exits.
    """
    if device == "cpu":
        return
    if not re.fullmatch(r"cuda(:(0|[1-9][0-9]?))?", device):
        raise InputError(f"device={device!r} is not supported. Use 'cpu', 'cuda' or 'cuda:INDEX'.")
    if not torch.backends.cuda.is_built():
        cause, remedy = f"torch {torch.__version__} is a CPU-only build", "Install a CUDA build of torch"
    elif cause := _find_cuda_error(device):
        remedy = "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    else:
        return
    raise InputError(
        f"No usable GPU for --gpu (device={device!r}) on host {socket.gethostname()}: {cause}. "
        f"{remedy}, or omit the option to run on the CPU."
    )


def _find_cuda_error(device: str) -> str:
    """Return the first sentence of the error from running a kernel on `device`, or "" on success.

    `torch.cuda.is_available` is true even for a GPU architecture that this build has no kernels for.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # they repeat the error over many lines
            torch.ones(1, device=device).item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return re.split(r"\.\s|\n", str(error).strip())[0].rstrip(".") or type(error).__name__
    return ""


def supports_bf16(device: str | torch.device) -> bool:
    """Return whether `device` has native bf16 arithmetic. Emulated bf16 is slower than fp32."""
    if torch.device(device).type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # ARM's `bf16` capability is excluded: the reduced-precision CPU paths are written for AVX-512.
    return bool(torch.cpu.get_capabilities().get("avx512_bf16", False))


def select_rows(rows: Tensor, indices: np.ndarray) -> Tensor:
    """Return `rows[indices]` through `index_select`, which is faster in both forward and backward passes."""
    selected = rows.index_select(0, to_device(indices.astype(np.int64).ravel(), rows.device))
    return selected if indices.ndim == 1 else selected.view(*indices.shape, *rows.shape[1:])


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Convert `values` to a tensor on `device`, without blocking on a transfer to a GPU."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def score_in_chunks(
    score: Callable[[pa.Array], Sequence[Tensor]], posts: pa.Array, device: torch.device
) -> list[np.ndarray]:
    """Apply `score` to chunks of `posts`, and concatenate each of its outputs over the chunks.

    Results are copied to the host only at the end, so a GPU scores one chunk while the next is tokenized.
    """
    chunk_size = POSTS_PER_CHUNK[device.type]
    results = [score(posts.slice(start, chunk_size)) for start in range(0, len(posts), chunk_size)]
    return [
        (torch.cat(chunks) if len(chunks) > 1 else chunks[0]).cpu().numpy()
        for chunks in zip(*results, strict=True)
    ]
