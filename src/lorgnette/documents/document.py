"""A converted file as `lorgnette.convert_documents` gives it."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from lorgnette.documents.assemble.flow import Flow
from lorgnette.documents.chunks.budget import DEFAULT_TOKENS, CountTokens, budget_of
from lorgnette.documents.chunks.chunker import Chunker
from lorgnette.documents.elements import PageContent
from lorgnette.documents.output.passages import PassageWriter
from lorgnette.documents.output.problems import on_page
from lorgnette.documents.output.public_page import to_page
from lorgnette.documents.output.syntax import MarkdownSyntax, Syntax, TextSyntax
from lorgnette.documents.page import Chunk, Page


class Document:
    """All of one file. In `markdown`, `text` and the chunks, what a break has cut is joined."""

    def __init__(
        self, source: Path, contents: Iterable[PageContent], count_tokens: CountTokens
    ) -> None:
        self.source = source
        self._contents = tuple(contents)
        self._count_tokens = count_tokens

    def __repr__(self) -> str:
        return f"Document(source={self.source!r})"

    @cached_property
    def pages(self) -> tuple[Page, ...]:
        return tuple(map(to_page, self._contents))

    @cached_property
    def problems(self) -> tuple[str, ...]:
        """Those of all its pages, each after its page's number."""
        return tuple(each for page in self.pages for each in on_page(page.number, page.problems))

    @cached_property
    def markdown(self) -> str:
        return self._written(MarkdownSyntax())

    @cached_property
    def text(self) -> str:
        return self._written(TextSyntax())

    def chunks(
        self,
        max_tokens: int = DEFAULT_TOKENS,
        tokenizer: str | os.PathLike[str] | CountTokens | None = None,
    ) -> list[Chunk]:
        """`tokenizer` is a hub id, a folder, or a function that counts a text's tokens.

        By default it is that of the model which read the pages.
        """
        if tokenizer is None:
            tokenizer = self._count_tokens
        chunker = Chunker(self.source, budget_of(max_tokens, tokenizer))
        return [chunk for page in self._contents for chunk in chunker.add(page)] + chunker.finish()

    def _written(self, syntax: Syntax) -> str:
        flow = Flow()
        passages = [passage for page in self._contents for passage in flow.add(page)]
        writer = PassageWriter(syntax)
        return writer.add(passages + flow.finish()) + writer.finish()
