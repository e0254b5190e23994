"""Dropout with cheaper random number generation on a CPU."""

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """Splits each 64-bit random number into four 16-bit ones, because sampling dominates the CPU cost."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Zero each element with probability `p` and rescale the others, in training mode only."""
        if not (self.training and inputs.is_cpu and 0 < self.p < 1):
            return super().forward(inputs)
        samples = torch.empty(-(-inputs.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        samples = samples.view(torch.int16)[: inputs.numel()].view(inputs.shape)
        keep_mask = samples.ge_(int(self.p * 2**16) - 2**15)
        return inputs * keep_mask.to(inputs.dtype).div_(1 - self.p)
