"""All that is learned of a page before the model sees it."""

from collections import Counter
from collections.abc import Sequence

from PIL.Image import Image

from lorgnette.documents.reading import pixels
from lorgnette.documents.reading.loops import LoopDetector
from lorgnette.documents.reading.words import count_letters, split_words
from lorgnette.documents.sources.loader import rotated
from lorgnette.documents.sources.text_layer import FormField, TextLayer

# A text layer covers the page if it has this share of the glyphs that the ink suggests. A scan may
# carry just a stamp as text, which says nothing of what else is on it.
_COVERING_SHARE = 0.3


class PreparedPage:
    def __init__(self, image: Image, text_layer: TextLayer) -> None:
        self.image = image
        self.text_layer = text_layer
        self.ink = pixels.measure_ink(image)
        self.fields = visible_fields(image, text_layer.fields)
        self.layer_words = split_words(" ".join(word.text for word in text_layer.words))
        layer_letters = count_letters(self.layer_words)
        self.layer_covers_page = layer_letters >= max(1, _COVERING_SHARE * self.ink.glyphs)

        # The rotation to try first. Upside down is assumed only on strong evidence.
        self.rotation = 0
        self.rotation_is_sure = self.ink.rotation_is_sure
        if self.layer_covers_page and text_layer.rotation is not None:
            self.rotation = text_layer.rotation
            self.rotation_is_sure = True
        elif self.ink.rotation_is_sure or self.ink.is_sideways:
            self.rotation = self.ink.rotation

        word_counts = Counter(self.layer_words) if self.layer_covers_page else None
        self.loop_detector = LoopDetector(max(self.ink.glyphs, layer_letters), word_counts)
        self._strokes = {0: self.ink.strokes}

    def upright(self, rotation: int) -> Image:
        return rotated(self.image, rotation)

    def strokes(self, rotation: int) -> pixels.Strokes:
        """Those of the page once it is turned."""
        if rotation not in self._strokes:
            self._strokes[rotation] = pixels.find_strokes(self.upright(rotation))
        return self._strokes[rotation]


def visible_fields(image: Image, fields: Sequence[FormField]) -> list[FormField]:
    """Leaves out the fields whose value a viewer does not show."""
    return [field for field in fields if pixels.shows_content(image, field.box)]
