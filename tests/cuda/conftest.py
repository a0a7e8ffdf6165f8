"""These suites run on a GPU if there is one, and otherwise on the fake of tests/fake_cuda.py."""

import pytest
import torch

from fake_cuda import gpus


@pytest.fixture
def gpu():
    """Provides a GPU. The value is the fake, or None if the GPU is real."""
    torch.manual_seed(0)
    with gpus() as fake_cuda:
        yield fake_cuda


@pytest.fixture
def fake_cuda(gpu):
    if gpu is None:
        pytest.skip("looks inside the fake GPU, which a machine with a real one does not use")
    return gpu
