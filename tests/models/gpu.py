"""Marks for tests that depend on a GPU."""

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use a GPU")
parametrize_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
