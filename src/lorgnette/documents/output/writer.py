"""Renders one input's pages in the chosen format, into its file or onto stdout."""

from collections.abc import Callable
from dataclasses import replace

from PIL.Image import Image

from lorgnette.core.errors import InputError
from lorgnette.documents.elements import Element, PageContent
from lorgnette.documents.output.formats import Format

# Takes a page's number and rotation, and gives its upright image or raises InputError.
LoadImage = Callable[[int, int], Image]
# Takes a page's number and a picture from it, and returns the path at which it was saved.
SavePicture = Callable[[int, Image], str]


class DocumentWriter:
    def __init__(
        self,
        format: Format,
        write: Callable[[bytes], None] | None,
        load_image: LoadImage,
        save_picture: SavePicture | None = None,
    ) -> None:
        """Without `write` the text is dropped. Without `save_picture` pictures are only marked."""
        self._format = format
        self._write_bytes = write
        self._load_image = load_image
        self._save_picture = save_picture

    def add(self, page: PageContent) -> PageContent:
        """Writes a page, and returns it with its pictures' paths and any further problem."""
        image = None
        if page.number is not None and self._needs_image(page):
            try:
                image = self._load_image(page.number, page.rotation)
            except InputError as error:
                # A page that could not be loaded for the model names this cause already.
                if str(error) not in page.problems:
                    page = replace(
                        page, problems=(*page.problems, f"its image is missing: {error}")
                    )
        if image is not None and page.number is not None:
            elements = [
                self._with_picture(element, page.number, image) for element in page.elements
            ]
            page = replace(page, elements=tuple(elements))
        self._write(self._format.add(page, image))
        return page

    def finish(self) -> None:
        self._write(self._format.finish())

    def _needs_image(self, page: PageContent) -> bool:
        has_pictures = any(element.kind == "picture" for element in page.elements)
        return self._format.shows_page_images or (has_pictures and self._save_picture is not None)

    def _with_picture(self, element: Element, page_number: int, image: Image) -> Element:
        if self._save_picture is None or element.kind != "picture" or element.box is None:
            return element
        left, top, right, bottom = element.box.in_pixels(image.size)
        if left >= right or top >= bottom:
            return element
        path = self._save_picture(page_number, image.crop((left, top, right, bottom)))
        return replace(element, saved_path=path)

    def _write(self, text: str) -> None:
        if text and self._write_bytes is not None:
            # A file's name may hold bytes that are not text.
            self._write_bytes(text.encode("utf-8", "replace"))
