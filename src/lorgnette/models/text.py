"""The shared decoder on its own."""

from collections.abc import Sequence

from lorgnette.checkpoints.checkpoint import Checkpoint
from lorgnette.checkpoints.names import Rename
from lorgnette.layers.decoder_config import DecoderConfig
from lorgnette.lora.sites import Site
from lorgnette.models.family import Family
from lorgnette.models.renames import GRANITE_MLP_RENAMES


class TextOnly(Family):
    decoder_name = "model"
    # An adapter may have been trained on the model without its head, whose names lack "model.".
    renames: Sequence[Rename] = (Rename(r"^(?=(?:layers|embed_tokens|norm)\b)", "model."),)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.decoder = DecoderConfig.parse(checkpoint.config)


class GraniteText(TextOnly):
    """Granite 4.0 with attention in every layer, which is also Granite Vision's decoder."""

    renames = (*TextOnly.renames, *GRANITE_MLP_RENAMES)

    def target_name(self, site: Site) -> str:
        """PEFT sees the fused MLP, under the checkpoint's name for it."""
        return site.stored_name
