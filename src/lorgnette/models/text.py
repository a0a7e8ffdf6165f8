"""The shared decoder on its own."""

from lorgnette.checkpoints.checkpoint import Checkpoint
from lorgnette.checkpoints.names import Rename
from lorgnette.layers.decoder_config import DecoderConfig
from lorgnette.models.family import Family


class TextOnly(Family):
    decoder_name = "model"
    # An adapter may have been trained on the model without its head, whose names lack "model.".
    renames = (Rename(r"^(?=(?:layers|embed_tokens|norm)\b)", "model."),)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.decoder = DecoderConfig.parse(checkpoint.config)
