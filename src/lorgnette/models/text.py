"""The shared decoder on its own."""

from lorgnette.checkpoints.checkpoint import Checkpoint
from lorgnette.layers.decoder import Decoder
from lorgnette.layers.decoder_config import DecoderConfig
from lorgnette.layers.loader import Loader
from lorgnette.models.family import Family, Model


class Text(Family):
    spellings = ((r"^(?=(?:layers|embed_tokens|norm)\b)", "model."),)  # trained without its head

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.decoder = DecoderConfig.parse(checkpoint.config)

    def load(self, loader: Loader) -> Model:
        return Model(Decoder(loader, self.decoder, "model"))
