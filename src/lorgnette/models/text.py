"""The shared decoder on its own."""

from lorgnette.checkpoints.checkpoint import Checkpoint
from lorgnette.layers.decoder_config import DecoderConfig
from lorgnette.models.family import Family


class Text(Family):
    decoder_name = "model"
    spellings = ((r"^(?=(?:layers|embed_tokens|norm)\b)", "model."),)  # trained without its head

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.decoder = DecoderConfig.parse(checkpoint.config)
