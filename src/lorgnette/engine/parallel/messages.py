"""What the leader sends to a follower over its socket.

A follower starts with three messages, each of which it answers: `LoadShard`, `Connect` and
`AllocateCache`. After that it takes any number of the other messages, and answers none.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from lorgnette.checkpoints.dummy import DummyTensors
from lorgnette.checkpoints.tensors import Tensors
from lorgnette.core.adapter import WeightChange
from lorgnette.core.engine_args import EngineArgs
from lorgnette.engine.layout import BatchLayout
from lorgnette.engine.sizing import CacheSize
from lorgnette.layers.quantization import Quantization
from lorgnette.layers.shard import Shard

OpenTensors = Callable[[], Tensors | DummyTensors]


@dataclass(frozen=True)
class LoadShard:
    """Answered with the names of the modules that the follower holds."""

    shard: Shard
    args: EngineArgs
    decoder_name: str
    open_tensors: OpenTensors
    quantization: Quantization
    num_threads: int
    scratch: Path


@dataclass(frozen=True)
class Connect:
    """Sent once all ranks have loaded. Answered with the KV blocks that fit on the GPU, if any."""


@dataclass(frozen=True)
class AllocateCache:
    """Answered with None, once the follower is ready to run."""

    size: CacheSize


@dataclass(frozen=True)
class AddAdapter:
    adapter_id: int  # by which later messages name the adapter
    changes: Mapping[str, WeightChange]


@dataclass(frozen=True)
class DropAdapters:
    adapter_ids: list[int]


@dataclass(frozen=True)
class Forward:
    layout: BatchLayout
    adapter_ids: list[int]
    # For each image of the layout, the layers whose deepstack features follow, as a tensor each.
    deepstack_layers: list[list[int]]
