"""Scored runs that the report and export tests share."""

import shutil

import pytest

from tests.analysis.markup_corpus import LABELS, make_markup_corpus
from tests.conftest import score_in_process  # noqa: F401
from tests.factories import save_tiny_model


@pytest.fixture(scope="session")
def custom_model(tmp_path_factory):
    """Save a multi-label model with 12 labels, some of which contain markup."""
    return save_tiny_model(tmp_path_factory.mktemp("custom") / "topics", "topics", "su4mlc", "labels", LABELS)


@pytest.fixture(scope="session")
def full_run(score_in_process, tiny_models, custom_model, tmp_path_factory):  # noqa: F811
    """ScoreColumn a run of several shards that enables every section of the report."""
    output_directory = tmp_path_factory.mktemp("full") / "<i>out"
    models = [tiny_models["big5"], tiny_models["mbti"], custom_model]
    options = {"keep": "text", "group_by": "<u>community", "period": "month", "embeddings": True}
    score_in_process(make_markup_corpus(), output_directory, model=models, shard_size=150, **options)
    return output_directory


@pytest.fixture
def run_copy(full_run, tmp_path):
    """Copy `full_run`, without reports and exports, for a test that modifies it."""
    return shutil.copytree(full_run, tmp_path / "out", ignore=shutil.ignore_patterns("*.html", "*.csv"))
