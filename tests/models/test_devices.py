"""Device validation and bf16 detection."""

import warnings

import pytest
import torch

import ray_persona
from ray_persona.errors import InputError
from ray_persona.models.devices import require_device, supports_bf16
from tests.models.gpu import needs_gpu, needs_no_gpu


@needs_no_gpu
@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_load_rejects_cuda_without_gpu(precision, tiny_models):
    with pytest.raises(InputError, match=r"No usable GPU for --gpu \(device='cuda'\)"):
        ray_persona.load(tiny_models["big5"], precision, device="cuda")


@pytest.mark.parametrize("device", ["gpu", "mps", "cuda:", "cuda:-1", "cuda:01", "CUDA", None])
def test_load_rejects_unsupported_device(device, tiny_models):
    with pytest.raises(InputError, match=f"device='{device}' is not supported"):
        ray_persona.load(tiny_models["big5"], device=device)


def test_error_names_cpu_only_build(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(InputError, match=r"is a CPU-only build\. Install a CUDA build of torch"):
        require_device("cuda")


@pytest.mark.parametrize(
    ("cause", "details"),
    [
        ("The NVIDIA driver on your system is too old (found version 11040)", ". Please update your driver."),
        ("CUDA error: no kernel image is available for execution on the device", "\nFor debugging consider"),
    ],
)
def test_cuda_error_is_truncated_to_first_sentence(cause, details, monkeypatch, recwarn):
    def raise_cuda_error(*_, **__):
        warnings.warn(cause, stacklevel=1)
        raise RuntimeError(cause + details)

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    with pytest.raises(InputError) as raised:
        require_device("cuda")
    assert f": {cause}. Check `nvidia-smi`" in str(raised.value)
    assert not recwarn.list


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        ({"architecture": "x86_64", "avx512_bf16": True}, True),
        ({"architecture": "x86_64", "avx512_f": True, "avx512_bf16": False}, False),
        ({"architecture": "arm64", "bf16": True}, False),
    ],
)
def test_cpu_bf16_requires_avx512_bf16(capabilities, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert supports_bf16("cpu") is expected


@needs_gpu
def test_gpu_index_must_exist():
    with pytest.raises(InputError, match="No usable GPU"):
        require_device(f"cuda:{torch.cuda.device_count()}")
    require_device("cuda:0")
