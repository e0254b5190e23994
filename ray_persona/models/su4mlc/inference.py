"""The fast path of SU4MLC: posts are batched by length, and scored by an implementation for the device."""

from copy import deepcopy

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ray_persona.models.batching import iterate_token_batches, restore_input_order
from ray_persona.models.devices import score_in_chunks
from ray_persona.models.network import Outputs
from ray_persona.models.su4mlc.packed import PackedSeq2Seq
from ray_persona.models.su4mlc.seq2seq import Seq2Seq


class SU4MLCInference:
    """Scores posts with a frozen copy of `network`."""

    def __init__(self, network: Seq2Seq, dtype: torch.dtype) -> None:
        is_cpu = network.device.type == "cpu"
        self.tokenize, self.device = network.get_row_indices, network.device
        self.backend = PackedSeq2Seq(network, dtype) if is_cpu else _CudaSeq2Seq(network, dtype)
        self.max_posts, max_elements = (128, 1 << 22) if is_cpu else (8192, 1 << 26)
        self.max_tokens = max_elements // network.settings.hidden_size

    def __call__(self, posts: pa.Array) -> Outputs:
        return Outputs(*score_in_chunks(self._score_chunk, posts, self.device))

    def _score_chunk(self, posts: pa.Array) -> list[Tensor]:
        token_ids, lengths = self.tokenize(posts)
        batches, results = [], []
        for batch, batch_ids in iterate_token_batches(token_ids, lengths, self.max_posts, self.max_tokens):
            batches.append(batch)
            results.append(self.backend.score(batch_ids, lengths[batch]))
        return [restore_input_order(tensors, batches) for tensors in zip(*results, strict=True)]


class _CudaSeq2Seq:
    """A copy of the trainable network, run through cuDNN."""

    def __init__(self, network: Seq2Seq, dtype: torch.dtype) -> None:
        shared_objects = (network.vocabulary, network.term_index, network.word_piece_splitter)
        self.network = deepcopy(network, {id(shared): shared for shared in shared_objects}).eval()
        self.network.encoder.flatten_parameters()
        self.network.decoder.flatten_parameters()
        self.uses_fp16 = dtype != torch.float32

    @torch.inference_mode()
    def score(self, token_ids: np.ndarray, lengths: np.ndarray) -> list[Tensor]:
        # cuDNN's half precision is fp16, and its fp32 would by default be only TF32.
        with (
            torch.autocast("cuda", torch.float16, enabled=self.uses_fp16),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            return self.network.score(token_ids, lengths)
