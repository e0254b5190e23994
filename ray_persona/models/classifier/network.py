"""A pretrained sequence classifier, for inference only."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from ray_persona.errors import InputError
from ray_persona.models.classifier.backends import AutoModelBackend, BertBackend
from ray_persona.models.classifier.tokenizer import ClassifierTokenizer
from ray_persona.models.devices import score_in_chunks
from ray_persona.models.examples import WindowSplitter
from ray_persona.models.network import FastPath, Network, Outputs
from ray_persona.models.pretrained import CONFIG_FILE, drop_remote_code_keys
from ray_persona.models.settings import Settings
from ray_persona.tasks import Task


class Classifier(Network):
    """The tokenizer of a `transformers` directory, and its weights in the fastest backend that runs them."""

    settings_class = Settings

    def __init__(self, settings: Settings, task: Task, vocabulary: Sequence[str], directory: Path) -> None:
        super().__init__(settings, task, vocabulary, directory)
        values = drop_remote_code_keys(json.loads((directory / CONFIG_FILE).read_bytes()))
        with _report_load_errors(directory):
            from transformers import AutoConfig

            config = AutoConfig.for_model(**values)
            self.backend = BertBackend.load(config, directory) or AutoModelBackend(config, directory)
            self.tokenizer = ClassifierTokenizer(config, directory, self.backend.max_tokens)

    def build_window_splitter(self) -> WindowSplitter:
        """Build the function that splits texts at the model's token limit."""
        return self.tokenizer.split_into_windows

    def fast_path(self, dtype: torch.dtype) -> FastPath:
        """Build a scorer that runs in `dtype`, and scores each distinct text once."""
        compute_outputs, device = self.backend.build_scorer(dtype), self.device
        encode = partial(self.tokenizer.encode_texts, with_token_types=self.backend.reads_token_types)

        def score_texts(texts: pa.Array) -> Outputs:
            unique_texts = texts.dictionary_encode()
            results = score_in_chunks(
                lambda chunk: compute_outputs(encode(chunk.to_pylist())), unique_texts.dictionary, device
            )
            return Outputs(*(np.asarray(result)[unique_texts.indices.to_numpy()] for result in results))

        return score_texts


@contextmanager
def _report_load_errors(directory: Path) -> Iterator[None]:
    """Replace the log messages and the exceptions of `transformers` with one InputError."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:  # `tokenizers` raises plain Exception
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot load the classifier in {directory} ({type(error).__name__}: {cause}). "
            "Download or copy the directory again, or specify another model."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
