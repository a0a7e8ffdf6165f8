import pytest

from books import Book
from lorgnette.documents.sources.pdf import PdfReader


@pytest.fixture(scope="session")
def pdfs():
    with PdfReader() as reader:
        yield reader


@pytest.fixture
def book(pdfs, tmp_path):
    return Book(pdfs, tmp_path)
