from contextlib import nullcontext

import pytest

from ray_persona.training.plan import TrainingPlan
from tests.training.helpers import LocalWorkerGroup


@pytest.fixture
def local_workers(monkeypatch):
    """Make `train` and `crossval` run without Ray, and with few bootstrap resamples."""
    monkeypatch.setattr(TrainingPlan, "start_workers", lambda *_: nullcontext(LocalWorkerGroup()))
    monkeypatch.setattr("ray_persona.evaluation.metrics.RESAMPLE_COUNT", 20)
