"""Training in one process: convergence, checkpoints, batches, distillation and `--init`."""

import numpy as np
import pytest
import torch

from ray_persona.datasets.dataset import UNLABELLED
from ray_persona.datasets.shards import LocalShards, get_label_matrix
from ray_persona.errors import InputError
from ray_persona.evaluation.metrics import compute_metrics, predict_cases
from ray_persona.inference.predictor import Predictor
from ray_persona.models.serialization import load_model, save_model
from ray_persona.storage.location import Location
from ray_persona.training import trainer
from ray_persona.training.batches import BatchSampler
from ray_persona.training.checkpoint import CheckpointStore
from ray_persona.training.examples import build_training_examples
from tests.models.gpu import parametrize_devices
from tests.training.helpers import (
    TASK_BY_ARCHITECTURE,
    fit_in_process,
    make_labelled_table,
    prepare_run,
    write_table,
)

FAST_SETTINGS = {"epochs": 6, "batch_size": 16, "learning_rate": 0.02, "dev_share": 0.25, "patience": 9}


@pytest.fixture
def labels_path(tmp_path):
    return write_table(make_labelled_table("labels"), tmp_path / "labels.parquet")


@pytest.fixture
def traits_path(tmp_path):
    return write_table(make_labelled_table("traits"), tmp_path / "traits.parquet")


@parametrize_devices
@pytest.mark.parametrize(
    ("architecture", "task"),
    [
        *TASK_BY_ARCHITECTURE.items(),
        *((baseline, task) for baseline in ("ngram", "encoder") for task in TASK_BY_ARCHITECTURE.values()),
    ],
)
def test_architecture_learns_task(architecture, task, device, tiny_encoder, tmp_path):
    path = write_table(make_labelled_table(task, people=96), tmp_path / "data.parquet")
    overrides = {"encoder_learning_rate": 0.003, "fine_tune": True} if architecture == "encoder" else {}
    recipe, shards, dev_posts = prepare_run(architecture, path, tiny_encoder, **FAST_SETTINGS | overrides)
    model, _ = fit_in_process(recipe, shards, dev_posts, tmp_path, device)
    save_model(model, tmp_path / "model")
    model = load_model(tmp_path / "model")
    result = compute_metrics(model.config, predict_cases(Predictor(model, "fp32"), dev_posts))
    metric = result["metrics"][recipe.task.primary_metric]
    assert recipe.task.name == task
    assert metric["value"] > 0.8
    assert metric["low"] > metric["baseline"]


@parametrize_devices
@pytest.mark.parametrize("checkpoint_count", [1, 2, 3])
def test_resumed_run_matches_uninterrupted_run(checkpoint_count, device, labels_path, tmp_path, monkeypatch):
    run = prepare_run("su4mlc", labels_path, **FAST_SETTINGS | {"epochs": 2, "averaging": 0.5})
    expected_model, expected_history = fit_in_process(*run, tmp_path / "uninterrupted", device)

    save_count, save = 0, CheckpointStore.save

    def save_and_interrupt(*arguments):
        nonlocal save_count
        save(*arguments)
        save_count += 1
        if save_count == checkpoint_count:
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", -1)  # also save within epochs
    monkeypatch.setattr(CheckpointStore, "save", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit_in_process(*run, tmp_path / "interrupted", device)
    model, history = fit_in_process(*run, tmp_path / "interrupted", device)
    assert history == expected_history
    torch.testing.assert_close(
        model.network.state_dict(), expected_model.network.state_dict(), rtol=0, atol=0
    )


def test_checkpoint_requires_same_identity(tmp_path):
    def compute_identity(frame, file_name, epochs=1):
        recipe, _, _ = prepare_run("c2w2s4pt", write_table(frame, tmp_path / file_name), epochs=epochs)
        return recipe.compute_identity()

    frame, store = make_labelled_table("traits"), CheckpointStore(Location.from_path(tmp_path / "work"))
    store.claim(compute_identity(frame, "a.parquet"), overwrite=False)
    fit_in_process(*prepare_run("c2w2s4pt", tmp_path / "a.parquet", epochs=1), tmp_path / "work")

    store.claim(compute_identity(frame.sample(frac=1), "shuffled.parquet"), overwrite=False)
    assert store.load()
    with pytest.raises(InputError, match="setting epochs"):
        store.claim(compute_identity(frame, "a.parquet", epochs=2), overwrite=False)
    frame.loc[3, "text"] = "edited"
    edited_identity = compute_identity(frame, "edited.parquet")
    with pytest.raises(InputError, match="differs in: data"):
        store.claim(edited_identity, overwrite=False)
    store.claim(edited_identity, overwrite=True)
    assert not store.load()


def test_early_stopping_keeps_best_epoch(tmp_path):
    frame = make_labelled_table("labels")
    frame["labels"] = frame["labels"].sample(frac=1, random_state=0).to_numpy()  # removes the signal
    settings = FAST_SETTINGS | {"epochs": 40, "patience": 2, "schedule": "constant"}
    path = write_table(frame, tmp_path / "data.parquet")
    model, history = fit_in_process(*prepare_run("su4mlc", path, **settings), tmp_path / "long")
    best_epoch = int(np.argmin([entry["dev_loss"] for entry in history])) + 1
    assert len(history) == best_epoch + 2 < 40
    short_run = prepare_run("su4mlc", path, **settings | {"epochs": best_epoch})
    expected_model, _ = fit_in_process(*short_run, tmp_path / "short")
    torch.testing.assert_close(model.network.state_dict(), expected_model.network.state_dict())


def test_averaging_updates_fine_tuned_encoder(tiny_encoder, labels_path, tmp_path):
    settings = FAST_SETTINGS | {"epochs": 1, "averaging": 0.5, "fine_tune": True}
    recipe, shards, dev_posts = prepare_run("encoder", labels_path, tiny_encoder, **settings)
    initial_weights = recipe.build_network().state_dict()
    weights = fit_in_process(recipe, shards, dev_posts, tmp_path)[0].network.state_dict()
    keys = [key for key in weights if key.endswith("widen.weight")]
    assert keys
    assert not any(torch.equal(weights[key], initial_weights[key]) for key in keys)


def test_non_finite_loss_raises(traits_path, tmp_path):
    run = prepare_run("c2w2s4pt", traits_path, learning_rate=1e30)
    with pytest.raises(InputError, match="loss is not finite"):
        fit_in_process(*run, tmp_path)


def test_epoch_contains_each_example_once(traits_path):
    recipe, (posts,), _ = prepare_run("c2w2s4pt", traits_path, batch_size=7)
    shards = LocalShards([posts[:100], posts[:0], posts[100:]])
    example_shards = shards.map(lambda shard: build_training_examples(shard, recipe))
    sampler = BatchSampler(example_shards, recipe.build_network(), recipe.settings)
    batches = [batch.inputs for batch in sampler.iter_epoch(3, skip_count=0)]
    assert len(batches) == len(sampler)
    assert sorted(text for inputs in batches for text in inputs) == sorted(posts["text"].to_pylist())
    assert [batch.inputs for batch in sampler.iter_epoch(3, skip_count=20)] == batches[20:]
    assert [batch.inputs for batch in sampler.iter_epoch(4, skip_count=0)] != batches


def test_distillation_blends_teacher_scores(labels_path, tmp_path):
    teacher, _ = fit_in_process(*prepare_run("ngram", labels_path), tmp_path)
    save_model(teacher, tmp_path / "teacher")
    unlabelled_path = write_table(make_labelled_table("labels", seed=1)[["text"]], tmp_path / "texts.parquet")
    recipe, (posts,), dev_posts = prepare_run(
        "su4mlc",
        labels_path,
        teachers=[tmp_path / "teacher"],
        unlabelled=[unlabelled_path, labels_path],
        teacher_weight=0.25,
    )
    is_unlabelled = posts["input"].to_numpy() == UNLABELLED
    assert is_unlabelled.sum() > 300
    assert not set(posts.filter(is_unlabelled)["text"].to_pylist()) & set(dev_posts["text"].to_pylist())
    soft_labels, labels = Predictor(teacher).score(posts["text"]).raw, get_label_matrix(posts, 3)
    expected = np.where(is_unlabelled[:, None], soft_labels, 0.25 * soft_labels + 0.75 * labels)
    np.testing.assert_allclose(
        get_label_matrix(build_training_examples(posts, recipe), 3), expected, atol=1e-6
    )


def test_init_copies_weights_except_resized_head(tiny_models, labels_path):
    init = tiny_models["emotion"]
    initial_network = load_model(init).network
    network = prepare_run("su4mlc", labels_path, init=init)[0].build_network()
    initial_weights, weights = dict(initial_network.named_parameters()), dict(network.named_parameters())
    copied_names = [name for name in weights if weights[name].shape == initial_weights[name].shape]
    assert network.vocabulary == initial_network.vocabulary
    assert len(weights) / 2 < len(copied_names) < len(weights)
    assert all(torch.equal(weights[name], initial_weights[name]) for name in copied_names)
    with pytest.raises(InputError, match="pretrained_embeddings='another' is incompatible with --init"):
        prepare_run("su4mlc", labels_path, init=init, pretrained_embeddings="another")
    with pytest.raises(InputError, match="is a su4mlc model"):
        prepare_run("ngram", labels_path, init=init)
