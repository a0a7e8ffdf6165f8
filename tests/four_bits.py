"""Random 4-bit weights, in each arrangement of groups that checkpoints and shards give."""

import torch

from lorgnette.core.four_bit import FourBitWeight

UNEVEN_TABLE = tuple(torch.linspace(-1, 1, 16).pow(3).roll(5).tolist())


def random_weight(outputs, group_of_input, table=None):
    """Its rows have about the norm 1. Its scales have either sign, and fit a float16."""
    inputs = len(group_of_input)
    groups = int(group_of_input.max()) + 1
    scales = (torch.rand(outputs, groups) + 0.5) / inputs**0.5
    scales *= torch.randn(outputs, groups).sign()
    zeros = torch.zeros(outputs, groups, dtype=torch.uint8)
    if table is None:
        zeros.random_(17)
        scales /= 6
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    return FourBitWeight(codes, scales.half().float(), zeros, group_of_input, table)


def _scattered(groups):
    return groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))]


# The group of each input.
GROUPINGS = {
    "groups of 32": torch.arange(96) // 32,
    "a short last group": torch.arange(300) // 128,
    "one group": torch.zeros(77, dtype=torch.int64),
    "act-order": _scattered(torch.arange(256) // 64),
    "a shard that cuts groups": (torch.arange(576) // 128)[200:400],
    "a shard with act-order": _scattered(torch.arange(512) // 128)[256:],
}
