"""Thread-level parallelism over torch's cores."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from ray_persona.models.threads import map_on_cores
from ray_persona.models.trignet import TrigNet, TrigNetSettings
from ray_persona.tasks import TASKS
from tests.factories import make_posts_table


@pytest.fixture
def three_threads():
    previous_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(previous_count)


def test_map_runs_concurrently_and_restores_thread_count(three_threads):
    barrier, weight = threading.Barrier(3, timeout=60), torch.ones(2, requires_grad=True)

    def compute(item):
        barrier.wait()
        return weight * torch.tensor([item, torch.get_num_threads()])

    results = torch.stack(map_on_cores(compute, range(30)))
    assert not results.requires_grad
    assert results.tolist() == [[item, 1] for item in range(30)]
    with ThreadPoolExecutor() as pool:
        assert torch.get_num_threads() == pool.submit(torch.get_num_threads).result() == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_encoder_vectors_are_independent_of_thread_count(dtype, three_threads, tiny_encoder):
    settings = TrigNetSettings(encoder=str(tiny_encoder), int8=True)
    encode = TrigNet(settings, TASKS["types"](["a"]), [], None).eval().build_inference_encoder(dtype)
    posts = make_posts_table(users=40, posts_each=50)["text"].combine_chunks()
    parallel_vectors = encode(posts)
    torch.set_num_threads(1)
    np.testing.assert_allclose(parallel_vectors, encode(posts), atol=1e-5)
