"""These suites run on a GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch

from stand_in import gpus


@pytest.fixture
def gpu():
    torch.manual_seed(0)
    with gpus() as stand_in:
        yield stand_in


@pytest.fixture
def stand_in(gpu):
    return gpu or pytest.skip("looks inside the stand-in, which a machine with a GPU does not use")
