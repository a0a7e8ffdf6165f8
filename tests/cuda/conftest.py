"""These suites run on a GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch

from fake_cuda import gpus


@pytest.fixture
def gpu():
    torch.manual_seed(0)
    with gpus() as fake_cuda:
        yield fake_cuda


@pytest.fixture
def fake_cuda(gpu):
    return gpu or pytest.skip("looks inside the stand-in, which a machine with a GPU does not use")
