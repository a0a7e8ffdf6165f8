import pytest
import torch

from lorgnette.ops.native import Native, usable_levels


@pytest.fixture(params=usable_levels())
def native(request):
    return Native(request.param)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
