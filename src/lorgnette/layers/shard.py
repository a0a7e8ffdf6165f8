"""Which part of a decoder's layers a process holds."""

from dataclasses import dataclass, replace

from lorgnette.core.errors import InputError
from lorgnette.layers.decoder_config import DecoderConfig


@dataclass(frozen=True)
class Shard:
    """Layers are cut into `pipeline` stages, and each layer between `tensor` processes. Ranks count stage by stage."""

    config: DecoderConfig
    tensor: int = 1
    pipeline: int = 1
    rank: int = 0

    def __post_init__(self) -> None:
        heads, kv_heads, layers = self.config.heads, self.config.kv_heads, self.config.layers
        # Where there are more processes than heads of keys, several hold the same one.
        sizes = [
            n for n in range(1, heads + 1) if not heads % n and not (kv_heads % n and n % kv_heads)
        ]
        if self.tensor not in sizes:
            raise InputError(
                f"tensor_parallel_size={self.tensor} does not divide this model's {heads} heads, {kv_heads} of them "
                f"for keys. Choose from {', '.join(map(str, sizes))}, or use pipeline_parallel_size."
            )
        if self.pipeline > layers:
            raise InputError(
                f"pipeline_parallel_size={self.pipeline} exceeds this model's {layers} layers. Choose 1 to {layers}."
            )

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline

    @property
    def all(self) -> list["Shard"]:
        return [replace(self, rank=rank) for rank in range(self.ranks)]

    @property
    def stage(self) -> int:
        return self.rank // self.tensor

    @property
    def layers(self) -> range:
        """The first stage, which also holds the rest of the model, never has more than another."""
        return range(
            *(self.config.layers * stage // self.pipeline for stage in (self.stage, self.stage + 1))
        )

    @property
    def queries(self) -> slice:
        return self._part(self.config.heads, self.config.head_dim)

    @property
    def keys(self) -> slice:
        return self._part(self.config.kv_heads, self.config.head_dim)

    @property
    def kv_heads(self) -> int:
        return max(1, self.config.kv_heads // self.tensor)

    @property
    def mlp(self) -> slice:
        return self._part(self.config.mlp_width, 1)

    def _part(self, count: int, width: int) -> slice:
        index = self.rank % self.tensor
        first, end = count * index // self.tensor, count * (index + 1) // self.tensor
        return slice(first * width, max(end, first + 1) * width)
