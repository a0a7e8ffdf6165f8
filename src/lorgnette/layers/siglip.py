"""The SigLIP tower, which Idefics3, Ovis1.6 and Granite Vision share."""

from collections.abc import Generator, Sequence

from torch import Tensor

from lorgnette.checkpoints.checkpoint import Json
from lorgnette.core.batch import Routing
from lorgnette.layers.loader import Loader
from lorgnette.layers.vit import (
    PositionEmbedding,
    TowerConfig,
    TowerEncoder,
    TowerLayerSpec,
    patch_embedding,
)

# The defaults of transformers' SiglipVisionConfig, which a config.json may leave out.
SIGLIP_DEFAULTS: Json = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}


class Siglip:
    """SigLIP's embeddings and layers, without its final norm and its pooling head."""

    def __init__(
        self, loader: Loader, config: TowerConfig, name: str, depths: Sequence[int] = ()
    ) -> None:
        embeddings = f"{name}.embeddings"
        self.patch_embedding = patch_embedding(
            loader, config, f"{embeddings}.patch_embedding", bias=True
        )
        self.positions = PositionEmbedding(loader, config, f"{embeddings}.position_embedding")
        spec = TowerLayerSpec()
        self.encoder = TowerEncoder(loader, config, f"{name}.encoder.layers", spec, depths)

    def __call__(
        self, patches: Tensor, routing: Routing, num_tiles: int
    ) -> Generator[None, None, list[Tensor]]:
        """Yields after each layer, and returns the hidden states at each of the depths."""
        positions = self.positions(routing, num_tiles)
        hidden_states = self.patch_embedding(patches, routing, residual=positions)
        return self.encoder(hidden_states, routing, num_tiles)
