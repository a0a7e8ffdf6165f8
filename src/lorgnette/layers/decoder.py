"""The language model that all families share."""

from collections.abc import Callable, Sequence

from torch import Tensor

from lorgnette.core.batch import Batch, Routing
from lorgnette.layers.decoder_config import DecoderConfig
from lorgnette.layers.embedding import Embedding, MatrixRows
from lorgnette.layers.linear import Linear
from lorgnette.layers.loader import Loader
from lorgnette.layers.norm import GemmaRMSNorm, Norm, RMSNorm
from lorgnette.layers.shard import Shard
from lorgnette.ops.interface import KVCache

_HEAD = "lm_head"

# Returns the sum of a tensor over the tensor-parallel shards of a layer, perhaps in a narrower
# type. It may overwrite the tensor.
AllReduce = Callable[[Tensor], Tensor]


def _norm(loader: Loader, config: DecoderConfig, name: str) -> Norm:
    """Loads one of the decoder's norms of the hidden states."""
    norm_class = GemmaRMSNorm if config.gemma_norms else RMSNorm
    return norm_class(loader, name, config.hidden_size, config.rms_norm_eps)


class DecoderLayer:
    """Self-attention and then a gated MLP, each of which adds its output to the hidden states."""

    def __init__(self, loader: Loader, decoder_name: str, number: int, shard: Shard) -> None:
        self._ops = loader.ops
        self._config = shard.config
        self._sliding_window = shard.config.sliding_windows[number]
        name = f"{decoder_name}.layers.{number}"
        self._load_attention(loader, name, shard)
        self._load_mlp(loader, name, shard)

    def _load_attention(self, loader: Loader, name: str, shard: Shard) -> None:
        config = shard.config
        q_width = config.num_heads * config.head_dim
        kv_width = config.num_kv_heads * config.head_dim
        shard_rows = (shard.query_channels, shard.kv_channels, shard.kv_channels)
        self._q_width = shard.query_channels.stop - shard.query_channels.start
        self.qkv_proj = Linear(
            loader,
            {
                f"{name}.self_attn.q_proj": q_width,
                f"{name}.self_attn.k_proj": kv_width,
                f"{name}.self_attn.v_proj": kv_width,
            },
            config.hidden_size,
            bias=config.qkv_bias,
            norm=_norm(loader, config, f"{name}.input_layernorm"),
            rounding=loader.quantization.rounding,
            output_slices=shard_rows,
        )
        self.q_norm: Norm | None = None
        self.k_norm: Norm | None = None
        if config.qk_norm:
            self.q_norm = RMSNorm(
                loader, f"{name}.self_attn.q_norm", config.head_dim, config.rms_norm_eps
            )
            self.k_norm = RMSNorm(
                loader, f"{name}.self_attn.k_norm", config.head_dim, config.rms_norm_eps
            )
        self.o_proj = Linear(
            loader,
            {f"{name}.self_attn.o_proj": config.hidden_size},
            q_width,
            bias=config.out_bias,
            rounding=loader.quantization.rounding,
            multiplier=config.residual_multiplier,
            input_slice=shard.query_channels,
        )
        self.attention_output_norm: Norm | None = None
        if config.gemma_norms:
            self.attention_output_norm = _norm(loader, config, f"{name}.post_attention_layernorm")

    def _load_mlp(self, loader: Loader, name: str, shard: Shard) -> None:
        config = shard.config
        # In Llama, `post_attention_layernorm` is the norm of the MLP's input. Gemma 2 gives that
        # name to a norm of the attention's output, and has two more norms around the MLP.
        self.mlp_output_norm: Norm | None = None
        if config.gemma_norms:
            input_norm = _norm(loader, config, f"{name}.pre_feedforward_layernorm")
            self.mlp_output_norm = _norm(loader, config, f"{name}.post_feedforward_layernorm")
        else:
            input_norm = _norm(loader, config, f"{name}.post_attention_layernorm")
        self.gate_up_proj = Linear(
            loader,
            {
                f"{name}.mlp.gate_proj": config.intermediate_size,
                f"{name}.mlp.up_proj": config.intermediate_size,
            },
            config.hidden_size,
            bias=config.mlp_bias,
            norm=input_norm,
            activation=config.activation,
            gated=True,
            rounding=loader.quantization.rounding,
            output_slices=(shard.mlp_channels, shard.mlp_channels),
        )
        self.down_proj = Linear(
            loader,
            {f"{name}.mlp.down_proj": config.hidden_size},
            config.intermediate_size,
            bias=config.mlp_bias,
            rounding=loader.quantization.rounding,
            multiplier=config.residual_multiplier,
            input_slice=shard.mlp_channels,
        )

    def __call__(
        self, hidden_states: Tensor, batch: Batch, kv_cache: KVCache, all_reduce: AllReduce | None
    ) -> Tensor:
        routing = batch.routing
        attended = self._attend(hidden_states, batch, kv_cache)
        hidden_states = _project_and_add(
            attended, self.o_proj, self.attention_output_norm, hidden_states, routing, all_reduce
        )
        activated = self.gate_up_proj.inner(hidden_states, routing)
        return _project_and_add(
            activated, self.down_proj, self.mlp_output_norm, hidden_states, routing, all_reduce
        )

    def _attend(self, hidden_states: Tensor, batch: Batch, kv_cache: KVCache) -> Tensor:
        config = self._config
        routing = batch.routing
        return self._ops.rotary_attention(
            self.qkv_proj(hidden_states, routing),
            self._q_width,
            routing.weights_for(self.q_norm),
            routing.weights_for(self.k_norm),
            batch,
            kv_cache,
            config.attention_scale,
            config.attention_soft_cap,
            self._sliding_window,
        )


def _project_and_add(
    x: Tensor,
    projection: Linear,
    output_norm: Norm | None,
    residual: Tensor,
    routing: Routing,
    all_reduce: AllReduce | None,
) -> Tensor:
    """Returns `residual + output_norm(all_reduce(projection(x)))`, in as few ops as it can."""
    if all_reduce is None and output_norm is None:
        return projection(x, routing, residual)
    output = projection(x, routing)
    if all_reduce is not None:
        output = all_reduce(output)
    if output_norm is None:
        return residual + output
    return output_norm(output, routing, residual)


class Layers:
    """The decoder layers that one process runs."""

    def __init__(self, loader: Loader, name: str, shard: Shard) -> None:
        self.shard = shard
        self.by_number = {
            number: DecoderLayer(loader, name, number, shard) for number in shard.layer_numbers
        }

    def __call__(
        self, batch: Batch, caches: Sequence[KVCache], all_reduce: AllReduce | None = None
    ) -> Tensor:
        """Returns the last layer's hidden states. `caches` has a KV cache for each layer."""
        hidden_states = batch.embeddings
        for (number, layer), kv_cache in zip(self.by_number.items(), caches, strict=True):
            for image in batch.deepstack:
                if number in image.by_layer:
                    hidden_states = hidden_states.index_add(0, image.rows, image.by_layer[number])
            hidden_states = layer(hidden_states, batch, kv_cache, all_reduce)
        return hidden_states


class Decoder:
    """What a model's first process holds: the whole embedding and head, and its shard of layers."""

    def __init__(self, loader: Loader, name: str, shard: Shard) -> None:
        config = shard.config
        self.config = config
        embedding_name = f"{name}.embed_tokens"
        tied = config.tie_word_embeddings
        self.embedding = Embedding(
            loader,
            embedding_name,
            config.vocab_size,
            config.hidden_size,
            tied_head=_HEAD if tied else None,
        )
        # The head is loaded before the layers to lower the peak of memory. Its unquantized weight
        # is the largest, so it should come and go while little else is loaded.
        self.head = Linear(
            loader,
            {_HEAD: config.vocab_size},
            config.hidden_size,
            norm=_norm(loader, config, f"{name}.norm"),
            multiplier=config.logit_multiplier,
            soft_cap=config.logit_soft_cap,
            tied_to=embedding_name if tied else None,
        )
        # AutoGPTQ and others store a tied head as a copy, so the values must tell if it is one.
        may_share = tied and loader.quantization.embeds_from_head
        if may_share and loader.have_same_floats(embedding_name, _HEAD):
            self.embedding.replace_weight(MatrixRows(loader.ops, self.head.base_matrix))
        self.layers = Layers(loader, name, shard)

    def embed(self, token_ids: Tensor, routing: Routing) -> Tensor:
        return self.embedding(token_ids, routing) * self.config.embedding_multiplier
