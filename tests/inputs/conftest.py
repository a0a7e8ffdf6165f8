import pytest

from lorgnette.inputs.media.scope import RequestScope


@pytest.fixture
def scope(tmp_path):
    with RequestScope(tmp_path) as scope:
        yield scope
