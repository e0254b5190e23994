"""MiniLM-L6 in ONNX Runtime, with every graph optimisation and posts sorted by length."""

import os

import numpy as np
import pyarrow as pa
from huggingface_hub import hf_hub_download

from ray_persona.models.hub import configure_hub_client
from ray_persona.models.transformer.network import EncoderNetwork

_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
ONNX_FILES = {"fp32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}


class OnnxEncoder:
    """Encodes posts to mean-pooled vectors [posts, width] on one thread."""

    def __init__(self, precision: str, network: EncoderNetwork) -> None:
        """Load the ONNX graph. The tokenizer is that of `network`, so that both read the same tokens."""
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import; telemetry is on by default
        import onnxruntime

        with configure_hub_client():
            path = hf_hub_download(_REPOSITORY, ONNX_FILES[precision])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)
        self.network = network

    def __call__(self, texts: pa.Array, batch_size: int) -> np.ndarray:
        posts = self.network.tokenize_posts(texts)
        lengths = np.array([len(post) for post in posts])
        order = np.argsort(lengths)
        vectors = np.empty((len(posts), self.network.encoder.width), np.float32)
        for start in range(0, len(posts), batch_size):
            indices = order[start : start + batch_size]
            mask = np.arange(lengths[indices[-1]]) < lengths[indices, None]
            token_ids = np.zeros(mask.shape, np.int64)
            token_ids[mask] = np.concatenate([posts[index] for index in indices])
            inputs = {
                "input_ids": token_ids,
                "attention_mask": mask.astype(np.int64),
                "token_type_ids": 0 * token_ids,
            }
            states = self.session.run(None, inputs)[0]
            vectors[indices] = (states * mask[..., None]).sum(1) / lengths[indices, None]
        return vectors
