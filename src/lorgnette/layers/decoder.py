"""The language model that all families share."""

from collections.abc import Callable, Sequence

from torch import Tensor

from lorgnette.core.batch import Batch, Routing
from lorgnette.layers.decoder_config import DecoderConfig
from lorgnette.layers.linear import Embedding, Linear, Norm
from lorgnette.layers.loader import Loader
from lorgnette.ops.interface import Handle

AllReduce = Callable[[Tensor], Tensor]  # sums a branch's output over the shards of a layer


class DecoderLayer:
    def __init__(self, loader: Loader, config: DecoderConfig, name: str) -> None:
        self._ops, self._config = loader.ops, config
        width, q, kv = config.width, config.heads * config.head_dim, config.kv_heads * config.head_dim
        self._widths = [q, kv, kv]
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        self.qkv = Linear(
            loader,
            {f"{attention}.q_proj": q, f"{attention}.k_proj": kv, f"{attention}.v_proj": kv},
            width,
            bias=config.attention_bias,
            norm=Norm(loader, f"{name}.input_layernorm", width, config.eps),
        )
        self.out = Linear(loader, {f"{attention}.o_proj": width}, q, bias=config.attention_bias)
        self.up = Linear(
            loader,
            {f"{mlp}.gate_proj": config.mlp_width, f"{mlp}.up_proj": config.mlp_width},
            width,
            bias=config.mlp_bias,
            norm=Norm(loader, f"{name}.post_attention_layernorm", width, config.eps),
            activation=config.activation,
            gated=True,
        )
        self.down = Linear(loader, {f"{mlp}.down_proj": width}, config.mlp_width, bias=config.mlp_bias)

    def __call__(self, x: Tensor, batch: Batch, cache: Handle, all_reduce: AllReduce | None) -> Tensor:
        routing = batch.routing

        def join(branch: Linear, inner: Tensor, residual: Tensor) -> Tensor:
            if all_reduce is None:
                return branch(inner, routing, residual)
            return residual + all_reduce(branch(inner, routing))

        qkv = self.qkv(x, routing)
        self._ops.rotate(qkv[:, : -self._widths[2]], batch.cos, batch.sin)
        q, k, v = qkv.split(self._widths, dim=1)
        x = join(self.out, self._ops.paged_attention(q, k, v, cache, batch.pages, self._config.head_dim**-0.5, 0, 0), x)
        return join(self.down, self.up(x, routing), x)


class Decoder:
    def __init__(self, loader: Loader, config: DecoderConfig, name: str, head: str = "lm_head") -> None:
        self.config = config
        self.embedding = Embedding(loader, f"{name}.embed_tokens", config.vocab_size, config.width)
        self.layers = [DecoderLayer(loader, config, f"{name}.layers.{i}") for i in range(config.layers)]
        self.head = Linear(
            loader,
            {head: config.vocab_size},
            config.width,
            norm=Norm(loader, f"{name}.norm", config.width, config.eps),
            tied_to=f"{name}.embed_tokens" if config.tied else None,
        )

    def embed(self, tokens: Tensor, routing: Routing) -> Tensor:
        return self.embedding(tokens, routing)

    def __call__(self, batch: Batch, caches: Sequence[Handle], all_reduce: AllReduce | None = None) -> Tensor:
        """The last layer's output for every row; `head` turns those that are wanted into logits."""
        x = batch.embeddings
        for number, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            for rows, added in batch.deepstack:
                if number in added:
                    x = x.index_add(0, rows, added[number])
            x = layer(x, batch, cache, all_reduce)
        return x
