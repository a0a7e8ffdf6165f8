"""All that is learned of a page before the model sees it."""

from collections import Counter
from dataclasses import replace
from functools import cached_property

from PIL import ImageOps
from PIL.Image import Image

from lorgnette.documents.elements import Box
from lorgnette.documents.ink import pixels
from lorgnette.documents.ink.writing import shows_writing
from lorgnette.documents.reading import slices
from lorgnette.documents.reading.loops import LoopDetector
from lorgnette.documents.reading.words import count_letters, split_words
from lorgnette.documents.sources.loader import rotated
from lorgnette.documents.sources.text_layer import TextLayer

# A text layer covers the page if it has this share of the glyphs that the ink suggests. A scan may
# carry just a stamp as text, which says nothing of what else is on it.
_COVERING_SHARE = 0.3
# In grey levels. Black print has some 150, and print that shows through a sheet less than 50.
_FAINT_CONTRAST = 60


class PreparedPage:
    def __init__(self, image: Image, text_layer: TextLayer, ink_scale: int | None = None) -> None:
        self.image = image
        self.text_layer = text_layer
        self.ink = pixels.measure_ink(image, ink_scale)
        self.small_line: float | None = None  # the height of its lines, if too low to read unsliced
        if ink_scale is None and slices.is_large(image.size):
            self._look_for_small_print()
        self.fields = [each for each in text_layer.fields if pixels.shows_content(image, each.box)]
        self.layer_words = split_words(" ".join(word.text for word in text_layer.words))
        layer_letters = count_letters(self.layer_words)
        # This decides whether the page counts as born-digital or as a scan.
        self.layer_covers_page = layer_letters >= max(1, _COVERING_SHARE * self.ink.glyphs)

        # The rotation to try first. Upside down is assumed only on strong evidence.
        self.rotation = 0
        self.rotation_is_sure = self.ink.rotation_is_sure
        if self.layer_covers_page and text_layer.rotation is not None:
            self.rotation = text_layer.rotation
            self.rotation_is_sure = True
        elif self.ink.rotation_is_sure or self.ink.is_sideways:
            self.rotation = self.ink.rotation
        # The rotation to try if the answer is doubtful. It is the same if there is no other.
        self.other_rotation = self.rotation
        if self.ink.rotation_is_sure:
            self.other_rotation = self.ink.rotation  # The text layer may have disagreed.
        elif not self.rotation_is_sure:
            self.other_rotation = (self.rotation + 180) % 360

        word_counts = Counter(self.layer_words) if self.layer_covers_page else None
        self.loop_detector = LoopDetector(max(self.ink.glyphs, layer_letters), word_counts)
        self._strokes = {0: self.ink.strokes}

    @property
    def needs_slices(self) -> bool:
        width, height = self.image.size
        if slices.is_tall((height, width) if self.rotation in (90, 270) else (width, height)):
            return True
        # Small print need not be legible where the PDF gives its characters.
        return not self.layer_covers_page and self.small_line is not None

    @property
    def is_faint_scan(self) -> bool:
        is_faint = self.ink.has_lines and self.ink.contrast < _FAINT_CONTRAST
        return is_faint and not self.layer_covers_page

    @property
    def is_wordless_picture(self) -> bool:
        has_glyphs = self.ink.glyphs > 0 or bool(self.text_layer.words)
        return not self.ink.blank and not has_glyphs and not self.shows_text

    @cached_property
    def needs_logprobs(self) -> bool:
        """They cost time, so they are asked for only where nothing else can check the model."""
        # Without other evidence, only the model's own doubt shows a page to be upside down.
        if not self.layer_covers_page or not self.rotation_is_sure:
            return True
        # The text in a picture is not in the layer. Looking for it also passes over plain photos.
        return shows_writing(self.text_layer.graphics)

    @cached_property
    def shows_text(self) -> bool:
        """Whether its pixels show print or handwriting, rather than only a photo or a drawing."""
        if self.ink.rotation_is_sure or shows_writing(self.image):
            return True
        # Stars are light marks on an even ground too, so light text must stand in lines.
        return self.ink.has_lines and shows_writing(ImageOps.invert(self.image.convert("L")))

    def part(self, rotation: int, box: Box, *, is_upright: bool) -> "PreparedPage":
        """A part of the turned page, as a page. Unless `is_upright`, it may be upside down."""
        upright = self.upright(rotation)
        image = upright.crop(box.in_pixels(upright.size))
        layer = _part_of_layer(self.text_layer.rotated(rotation), box)
        part = PreparedPage(image, layer, self.ink.strokes.scale)
        part.fields = self.fields
        part.rotation = 0
        part.rotation_is_sure = is_upright
        part.other_rotation = 0 if is_upright else 180
        return part

    def upright(self, rotation: int) -> Image:
        return rotated(self.image, rotation)

    def strokes(self, rotation: int) -> pixels.Strokes:
        """Those of the page once it is turned."""
        if rotation not in self._strokes:
            scale = self.ink.strokes.scale
            self._strokes[rotation] = pixels.find_strokes(self.upright(rotation), scale)
        return self._strokes[rotation]

    def _look_for_small_print(self) -> None:
        """Ink is measured on a shrunken copy of a large image, in which small print is lost."""
        ink = self.ink
        if ink.strokes.scale > 1:
            ink = pixels.measure_ink(self.image, scale=1)
        if slices.has_small_print(self.image, ink):
            self.ink = ink
            self.small_line = ink.line_height


def _part_of_layer(layer: TextLayer, part: Box) -> TextLayer:
    if not layer.words:
        return TextLayer(text=layer.text)
    left, top, right, bottom = part.in_pixels(layer.graphics.size)
    words = []
    for word in layer.words:
        x, y = word.box.centre
        if left <= x < right and top <= y < bottom:
            box = word.box
            moved = Box(box.left - left, box.top - top, box.right - left, box.bottom - top)
            words.append(word._replace(box=moved))
    graphics = layer.graphics.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
    return replace(layer, words=words, graphics=graphics, rotation=0, fields=())
