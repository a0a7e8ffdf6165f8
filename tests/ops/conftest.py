import pytest
import torch

from lorgnette.ops.native import Native, usable_levels


@pytest.fixture(params=usable_levels())
def native(request):
    """The native backend, at each instruction level that this CPU can run."""
    return Native(request.param)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
