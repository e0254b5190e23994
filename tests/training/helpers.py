"""Synthetic labelled data with a strong signal, and helpers that train without Ray."""

from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa

from ray_persona.corpus.options import LabelOptions, ReadOptions
from ray_persona.datasets.dataset import LabelledDataset, read_into_memory
from ray_persona.datasets.shards import LocalShards
from ray_persona.storage.location import Location
from ray_persona.training.checkpoint import CheckpointStore
from ray_persona.training.examples import build_training_examples
from ray_persona.training.fitting import fit_model
from ray_persona.training.preparation import prepare_training_data
from ray_persona.training.recipe import Recipe, resolve_settings
from ray_persona.training.teachers import label_posts
from tests.factories import DIMENSIONS, get_tiny_settings

FILLER_WORDS = ["the", "a", "and", "today", "we", "see", "walk", "rain", "book", "coffee", "this", "my"]
KEYWORD_BY_LABEL = {"joy": "happy", "anger": "hate", "sadness": "sad"}
KEYWORDS_BY_DIMENSION = [("loud", "quiet"), ("work", "hope"), ("feel", "think"), ("school", "play")]
POSTS_PER_PERSON = 8
TASK_BY_ARCHITECTURE = {"c2w2s4pt": "traits", "trignet": "types", "su4mlc": "labels"}


def make_labelled_table(task, people=40, seed=0):
    """Make a DataFrame of posts whose keywords predict their labels."""
    rng = np.random.default_rng(seed)

    def make_text(keywords):
        return " ".join(rng.permutation([*rng.choice(FILLER_WORDS, rng.integers(3, 7)), *keywords]))

    def make_row(person_index):
        user_id = f"writer{seed}x{person_index}"
        if task == "labels":
            labels = [label for label in KEYWORD_BY_LABEL if rng.random() < 0.35]
            return {"text": make_text(KEYWORD_BY_LABEL[label] for label in labels), "labels": labels}
        if task == "classes":
            label = rng.choice(list(KEYWORD_BY_LABEL))
            return {"user_id": user_id, "text": make_text([KEYWORD_BY_LABEL[label]]), "label": label}
        if task == "traits":
            quantile = (person_index + 0.5) / people
            keywords = np.where(rng.random(3) < quantile, "love", "never")
            return {"user_id": user_id, "text": make_text(keywords), "warmth": 1 + 4 * quantile}
        bits = [person_index >> shift & 1 for shift in range(4)]
        keywords = [pair[bit] for pair, bit in zip(KEYWORDS_BY_DIMENSION, bits, strict=True)]
        return {"user_id": user_id, "text": make_text(keywords), **dict(zip(DIMENSIONS, bits, strict=True))}

    return pd.DataFrame([make_row(index) for index in range(people) for _ in range(POSTS_PER_PERSON)])


def write_table(frame, path):
    """Write `frame` as Parquet, and return `path` as a string."""
    frame.to_parquet(path)
    return str(path)


def prepare_run(
    architecture, path, encoder=None, *, task=None, init=None, teachers=(), unlabelled=(), **overrides
):
    """Return the recipe, training shards and dev posts of a tiny network."""
    dataset = LabelledDataset.open(path, ReadOptions(), LabelOptions(), task=task, unlabelled=unlabelled)
    settings = resolve_settings(architecture, get_tiny_settings(architecture, encoder) | overrides, init)
    recipe = Recipe("model", architecture, dataset.task, settings, init, tuple(teachers))
    return prepare_training_data(recipe, LocalShards([read_into_memory(dataset)[0]]), None)


def fit_in_process(recipe, post_shards, dev_posts, checkpoint_directory, device="cpu"):
    """Fit the result of `prepare_run`. Return the model and its history."""
    example_shards = post_shards.map(lambda shard: build_training_examples(shard, recipe))
    checkpoint_store = CheckpointStore(Location.from_path(checkpoint_directory))
    result = fit_model(recipe, example_shards, dev_posts, checkpoint_store, device)
    return result.model, result.history


class LocalWorkerGroup:
    """Runs the steps of `WorkerGroup` in this process."""

    def read_shards(self, dataset):
        tables = [table for index in range(dataset.split_count) for table in dataset.read_split(index)]
        return LocalShards([dataset.preprocess_shard(pa.concat_tables(tables))])

    def label_with_teachers(self, shards, recipe, cache_directory, progress):
        return shards.map(lambda shard: label_posts(shard, recipe, cache_directory))

    def train(self, runs, progress):
        results = []
        for recipe, shards, dev_posts, checkpoint_store, finalize in runs:
            example_shards = shards.map(partial(build_training_examples, recipe=recipe))
            results.append(finalize(fit_model(recipe, example_shards, dev_posts, checkpoint_store)))
        return results
