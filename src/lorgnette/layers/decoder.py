"""The language model that all families share."""

from collections.abc import Callable, Sequence

from torch import Tensor

from lorgnette.core.batch import Batch, Routing
from lorgnette.layers.decoder_config import DecoderConfig
from lorgnette.layers.linear import Linear, Norm
from lorgnette.layers.loader import Loader
from lorgnette.layers.shard import Shard
from lorgnette.layers.tables import Embedding
from lorgnette.ops.interface import Handle

AllReduce = Callable[
    [Tensor], Tensor
]  # sums a branch's output over the shards of a layer, in place


def _norm(loader: Loader, config: DecoderConfig, name: str, width: int | None = None) -> Norm:
    return Norm(loader, name, width or config.width, config.eps, plus_one=config.gemma_norms)


class DecoderLayer:
    def __init__(self, loader: Loader, decoder: str, number: int, shard: Shard) -> None:
        config, name = shard.config, f"{decoder}.layers.{number}"
        self._ops, self._attention = (
            loader.ops,
            (config.attention_scale, config.attention_cap, config.windows[number]),
        )
        width, q, kv = (
            config.width,
            config.heads * config.head_dim,
            config.kv_heads * config.head_dim,
        )
        self._widths = [part.stop - part.start for part in (shard.queries, shard.keys, shard.keys)]
        attention, mlp, gain = f"{name}.self_attn", f"{name}.mlp", config.branch_gain
        before_mlp = _norm(loader, config, f"{name}.post_attention_layernorm")
        self.after_attention = self.after_mlp = None
        if config.gemma_norms:  # here that name means what it says
            self.after_attention, before_mlp = (
                before_mlp,
                _norm(loader, config, f"{name}.pre_feedforward_layernorm"),
            )
            self.after_mlp = _norm(loader, config, f"{name}.post_feedforward_layernorm")
        self.head_norms = [
            _norm(loader, config, f"{attention}.{part}_norm", config.head_dim)
            for part in "qk"
            if config.qk_norm
        ]
        self.qkv = Linear(
            loader,
            {f"{attention}.q_proj": q, f"{attention}.k_proj": kv, f"{attention}.v_proj": kv},
            width,
            bias=config.qkv_bias,
            norm=_norm(loader, config, f"{name}.input_layernorm"),
            rows=(shard.queries, shard.keys, shard.keys),
        )
        self.out = Linear(
            loader,
            {f"{attention}.o_proj": width},
            q,
            bias=config.out_bias,
            gain=gain,
            columns=shard.queries,
        )
        self.up = Linear(
            loader,
            {f"{mlp}.gate_proj": config.mlp_width, f"{mlp}.up_proj": config.mlp_width},
            width,
            bias=config.mlp_bias,
            norm=before_mlp,
            activation=config.activation,
            gated=True,
            rows=(shard.mlp, shard.mlp),
        )
        self.down = Linear(
            loader,
            {f"{mlp}.down_proj": width},
            config.mlp_width,
            bias=config.mlp_bias,
            gain=gain,
            columns=shard.mlp,
        )

    def __call__(
        self, x: Tensor, batch: Batch, cache: Handle, all_reduce: AllReduce | None
    ) -> Tensor:
        routing = batch.routing

        def join(branch: Linear, inner: Tensor, norm: Norm | None, residual: Tensor) -> Tensor:
            if all_reduce is None and norm is None:
                return branch(inner, routing, residual)
            y = all_reduce(branch(inner, routing)) if all_reduce else branch(inner, routing)
            return norm(y, routing, residual) if norm else residual + y

        qkv = self.qkv(x, routing)
        q, k, v = qkv.split(self._widths, dim=1)
        for heads, norm in zip((q, k), self.head_norms, strict=False):
            self._ops.rotate(heads, batch.cos, batch.sin, routing.choices(norm), routing.slots)
        if not self.head_norms:
            self._ops.rotate(qkv[:, : -v.shape[1]], batch.cos, batch.sin)
        attended = self._ops.paged_attention(q, k, v, cache, batch.block_tables, *self._attention)
        x = join(self.out, attended, self.after_attention, x)
        return join(self.down, self.up(x, routing), self.after_mlp, x)


class Layers:
    """A shard's part of the decoder's layers."""

    def __init__(self, loader: Loader, name: str, shard: Shard) -> None:
        self.shard = shard
        self.by_number = {
            number: DecoderLayer(loader, name, number, shard) for number in shard.layers
        }

    def __call__(
        self, batch: Batch, caches: Sequence[Handle], all_reduce: AllReduce | None = None
    ) -> Tensor:
        x = batch.embeddings
        for (number, layer), cache in zip(self.by_number.items(), caches, strict=True):
            for image in batch.deepstack:
                if number in image.by_layer:
                    x = x.index_add(0, image.rows, image.by_layer[number])
            x = layer(x, batch, cache, all_reduce)
        return x


class Decoder:
    """What the first process of a model holds: both ends whole, and its shard of the layers between them."""

    def __init__(self, loader: Loader, name: str, shard: Shard) -> None:
        self.config = config = shard.config
        # The head before the layers: its unpacked copy is the largest, so it should come and go while little is loaded.
        self.embedding = Embedding(loader, f"{name}.embed_tokens", config.vocab_size, config.width)
        self.head = Linear(
            loader,
            {"lm_head": config.vocab_size},
            config.width,
            norm=_norm(loader, config, f"{name}.norm"),
            gain=config.logit_gain,
            cap=config.logit_cap,
            tied_to=f"{name}.embed_tokens" if config.tied else None,
        )
        self.layers = Layers(loader, name, shard)
        for number in range(shard.layers.stop, config.layers):
            DecoderLayer(loader.elsewhere(), name, number, shard)

    def embed(self, tokens: Tensor, routing: Routing) -> Tensor:
        return self.embedding(tokens, routing) * self.config.embedding_gain
