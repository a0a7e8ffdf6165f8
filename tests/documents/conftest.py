import pytest

from lorgnette.documents.sources.pdf import PdfReader


@pytest.fixture(scope="module")
def pdfs():
    with PdfReader() as reader:
        yield reader
