import os
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import settings

import ray_persona
from ray_persona.scoring import api
from ray_persona.scoring.pipeline import LocalExecutor
from tests import factories
from tests.scoring.corpora import make_varied_corpus

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")

INTEGRATION_DIRECTORY = Path(__file__).with_name("integration")


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(INTEGRATION_DIRECTORY) or "s3" in item.fixturenames:
            item.add_marker(pytest.mark.integration)


@pytest.fixture(scope="session")
def ray_session():
    """The product's own embedded Ray, shared by all the tests."""
    from ray_persona.runtime.session import RayOptions, start_session

    with start_session(RayOptions(workers=2), extra_cpus=1) as session:
        yield session


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    return factories.save_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory, tiny_encoder):
    directory = tmp_path_factory.mktemp("models")
    specifications = {
        "big5": ("c2w2s4pt", "traits", factories.TRAITS),
        "mbti": ("trignet", "types", factories.DIMENSIONS),
        "emotion": ("su4mlc", "labels", factories.EMOTIONS),
    }
    return {
        name: factories.save_tiny_model(directory / name, name, *specification, tiny_encoder)
        for name, specification in specifications.items()
    }


@pytest.fixture(scope="session")
def real_data():
    if not (directory := os.environ.get("RAY_PERSONA_DATA")):
        pytest.skip("RAY_PERSONA_DATA does not name a directory of real corpora")
    return Path(directory)


@pytest.fixture(scope="session")
def scorer(tiny_models):
    return ray_persona.load(list(tiny_models.values()), "fp32")


@pytest.fixture(scope="session")
def next_big5(tmp_path_factory):
    """Another version of the tiny big5: other weights, and fewer columns."""
    directory = tmp_path_factory.mktemp("next") / "big5"
    return factories.save_tiny_model(directory, "big5", "c2w2s4pt", "traits", factories.TRAITS[:3])


@pytest.fixture(scope="session")
def score_in_process(tiny_models):
    """`ray_persona.score` with its stages run in this process. By default, all the tiny models at fp32."""

    def score(source, output_directory, executor=None, models=tuple(tiny_models), **options):
        options = {"model": [tiny_models[name] for name in models], "precision": "fp32"} | options
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(api, "_start_executor", lambda *_: nullcontext(executor or LocalExecutor()))
            return api.score(source, output_directory, **options)

    return score


@pytest.fixture(scope="session")
def varied_corpus():
    return make_varied_corpus()


@pytest.fixture(scope="session")
def reference_output(score_in_process, varied_corpus, tmp_path_factory):
    """The corpus, scored in one shard."""
    directory = tmp_path_factory.mktemp("reference")
    score_in_process(varied_corpus, directory, group_by="community", period="month")
    return directory


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"
