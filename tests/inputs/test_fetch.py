"""Images in data: URLs and in local files."""

import base64

import pytest
from PIL import Image

from lorgnette.core.errors import InputError
from lorgnette.inputs.media import data_url
from lorgnette.inputs.media.fetch import Fetcher, MediaRules
from lorgnette.inputs.policy import UNTRUSTED
from lorgnette.multimodal.utils import encode_image_base64, fetch_image

PICTURE = Image.new("RGB", (3, 2), "teal")
BASE64 = encode_image_base64(PICTURE)
PNG = base64.b64decode(BASE64)


@pytest.fixture
def allowed(tmp_path):
    folder = tmp_path / "media"
    folder.mkdir()
    return folder


def test_every_kind_of_address_gives_the_picture(tmp_path):
    path = tmp_path / "a 图.png"
    path.write_bytes(PNG)
    inline = f"data:image/jpeg;base64,{BASE64[:20]}\n{BASE64[20:]}"
    for url in (inline, str(path), path.as_uri()):
        assert fetch_image(url).tobytes() == PICTURE.tobytes()


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("data:image/png;base64,@@@", "not valid base64"),
        ("data:;base64,QQ==QQ==", "not valid base64"),
        ("data:image/png,abc", "must have the form"),
        ("s3://bucket/a.png", "Cannot fetch"),
        ("file://a.test/a.png", "Cannot fetch"),
        pytest.param("a" * 65_537, "may have 65,536 characters", id="too long"),
    ],
)
def test_refusals_name_the_cause(scope, url, words):
    with pytest.raises(InputError, match=words):
        Fetcher(MediaRules(), scope).locate(url)


@pytest.mark.parametrize("piece_length", range(3, 12))
def test_a_data_url_may_be_split_anywhere(monkeypatch, scope, piece_length):
    monkeypatch.setattr(data_url, "_PIECE_LENGTH", piece_length)
    data = bytes(range(256))
    text = base64.encodebytes(data).decode().replace("+", "%2B").replace("=", "%3D")
    assert Fetcher(MediaRules(), scope).locate(f"data:;base64,{text}") == data


def test_a_data_url_has_a_limit(monkeypatch):
    url = f"data:;base64,{BASE64}"
    monkeypatch.setattr(data_url, "_LONGEST_DATA_URL", len(url))
    assert fetch_image(url).size == PICTURE.size
    with pytest.raises(InputError, match=f"may have {len(url)} characters"):
        fetch_image(url + "\n")


def test_an_allowed_folder_is_judged_after_links(tmp_path, allowed, scope):
    (allowed / "link.png").symlink_to(tmp_path / "a.png")
    fetcher = Fetcher(MediaRules(folder=str(allowed)), scope)
    assert fetcher.locate((allowed / "a.png").as_uri()) == allowed / "a.png"
    for source in (allowed / "link.png", f"{allowed}/../a.png"):
        with pytest.raises(InputError, match="allowed_local_media_path"):
            fetcher.locate(source)


def test_a_stranger_learns_nothing_of_other_files(tmp_path, allowed, scope):
    (allowed / "a.png").write_bytes(PNG)
    (tmp_path / "secret.png").write_bytes(PNG)
    (allowed / "link.png").symlink_to(tmp_path / "secret.png")
    (allowed / "loop").symlink_to(allowed / "loop")

    def refusal(rules, name):
        with pytest.raises(InputError, match="allowed_local_media_path") as caught:
            Fetcher(rules, scope).locate(f"{allowed}/{name}")
        return str(caught.value)

    without_a_folder = refusal(MediaRules(policy=UNTRUSTED), "a.png")
    assert str(tmp_path) not in without_a_folder

    rules = MediaRules(folder=str(allowed), policy=UNTRUSTED)
    assert Fetcher(rules, scope).locate((allowed / "a.png").as_uri()) == allowed / "a.png"
    outside = ["../secret.png", "../absent.png", "link.png", "loop/../link.png"]
    not_files = ["loop", ".", "absent.png", "\0"]
    for name in outside + not_files:
        assert refusal(rules, name) == without_a_folder
