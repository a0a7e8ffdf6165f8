"""What rank 0 tells a worker over its channel. A worker knows an adapter by the number that it came with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lorgnette.checkpoints.dummy import DummyTensors
from lorgnette.checkpoints.tensors import Tensors
from lorgnette.core.options import EngineArgs
from lorgnette.engine.stage import Layout
from lorgnette.layers.shard import Shard
from lorgnette.lora.sites import Change


@dataclass(frozen=True)
class Setup:
    shard: Shard
    args: EngineArgs
    decoder_name: str
    tensors: Callable[[], Tensors | DummyTensors]
    threads: int
    scratch: Path


@dataclass(frozen=True)
class LoadAdapter:
    adapter: int
    changes: Mapping[str, Change]


@dataclass(frozen=True)
class DropAdapters:
    adapters: list[int]


@dataclass(frozen=True)
class Forward:
    layout: Layout
    adapters: list[int]
    # Each image's rows, and the layers whose features follow as tensors.
    deepstack: list[tuple[NDArray[np.int64], list[int]]]
