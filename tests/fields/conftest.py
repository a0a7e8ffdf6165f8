import pytest

from labels import TRAIN_QUICKLY, write_shapes
from lorgnette.cli.main import main


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="session")
def trained(tiny_vlm, shapes, tmp_path_factory):
    """An adapter on all three parts, with an image size of its own."""
    folder = tmp_path_factory.mktemp("trained") / "adapter"
    options = ["--parts", "tower,connector,decoder", "--tower-layers", "1", "--image-size", "64"]
    command = ["train", str(shapes), "-o", str(folder), "--model", str(tiny_vlm)]
    assert main([*command, *options, *TRAIN_QUICKLY]) == 0
    return folder
