"""Which part of a decoder's layers a process holds."""

from dataclasses import dataclass, replace

from lorgnette.core.errors import InputError
from lorgnette.layers.decoder_config import DecoderConfig


@dataclass(frozen=True)
class Shard:
    """The part of one rank.

    The layers are divided into `pipeline` stages, and each layer is split between the `tensor`
    ranks of its stage. The ranks of one stage have consecutive numbers.
    """

    config: DecoderConfig
    tensor: int = 1  # tensor_parallel_size
    pipeline: int = 1  # pipeline_parallel_size
    rank: int = 0

    def __post_init__(self) -> None:
        check_parallel_sizes(self.config, self.tensor, self.pipeline)

    @property
    def ranks(self) -> int:
        """The number of processes, which torch.distributed calls the world size."""
        return self.tensor * self.pipeline

    @property
    def all(self) -> list["Shard"]:
        """The shard of every rank, in order."""
        return [replace(self, rank=rank) for rank in range(self.ranks)]

    @property
    def stage(self) -> int:
        return self.rank // self.tensor

    @property
    def layers(self) -> range:
        """The numbers of this stage's layers.

        The first stage also holds the rest of the model, so it never gets more than another.
        """
        first = self.config.layers * self.stage // self.pipeline
        end = self.config.layers * (self.stage + 1) // self.pipeline
        return range(first, end)

    @property
    def queries(self) -> slice:
        """This rank's channels of the queries."""
        return self._channels(self.config.heads, self.config.head_dim)

    @property
    def keys(self) -> slice:
        """This rank's channels of the keys, and likewise of the values."""
        return self._channels(self.config.kv_heads, self.config.head_dim)

    @property
    def kv_heads(self) -> int:
        """The number of KV heads that this rank holds."""
        return max(1, self.config.kv_heads // self.tensor)

    @property
    def mlp(self) -> slice:
        """This rank's channels of the MLP's hidden layer."""
        return self._channels(self.config.mlp_width, 1)

    def _channels(self, num_groups: int, group_width: int) -> slice:
        """Returns this rank's share of some groups of channels, which is at least one group."""
        tensor_rank = self.rank % self.tensor
        first = num_groups * tensor_rank // self.tensor
        end = num_groups * (tensor_rank + 1) // self.tensor
        end = max(end, first + 1)
        return slice(first * group_width, end * group_width)


def check_parallel_sizes(config: DecoderConfig, tensor: int, pipeline: int) -> None:
    """Refuses sizes by which this decoder cannot be split."""
    tensor_sizes = [size for size in range(1, config.heads + 1) if _divides_heads(size, config)]
    if tensor not in tensor_sizes:
        raise InputError(
            f"tensor_parallel_size={tensor} does not divide this model's {config.heads} heads, "
            f"{config.kv_heads} of them for keys. Choose from {', '.join(map(str, tensor_sizes))}, "
            "or use pipeline_parallel_size."
        )
    if pipeline > config.layers:
        raise InputError(
            f"pipeline_parallel_size={pipeline} exceeds this model's {config.layers} layers. "
            f"Choose 1 to {config.layers}."
        )


def _divides_heads(size: int, config: DecoderConfig) -> bool:
    if config.heads % size != 0:
        return False
    # If there are more ranks than KV heads, several ranks hold a copy of the same KV head.
    return config.kv_heads % size == 0 or size % config.kv_heads == 0
