import pytest

from books import Book


@pytest.fixture
def book(pdfs, tmp_path):
    return Book(pdfs, tmp_path)
