"""The small helpers that vLLM's examples import."""

import pytest
import torch
from PIL import Image

from lorgnette.assets import image as image_assets
from lorgnette.assets.video import VideoAsset
from lorgnette.multimodal.image import convert_image_mode
from lorgnette.multimodal.utils import encode_image_url, fetch_image
from lorgnette.platforms import current_platform
from lorgnette.transformers_utils.chat_templates import get_chat_template_fallback_path
from tiny import picture


def test_a_data_url_holds_the_picture():
    image = picture(30, 20)
    assert fetch_image(encode_image_url(image)).tobytes() == image.tobytes()
    assert encode_image_url(image, format="JPEG").startswith("data:image/jpeg;base64,/9j/")
    grey = image.convert("L")
    assert encode_image_url(image, image_mode="L") == encode_image_url(grey, image_mode=None)


def test_a_background_shows_through_in_rgb():
    image = Image.new("RGBA", (2, 1), (9, 9, 9, 0))
    image.putpixel((1, 0), (1, 2, 3, 255))
    assert convert_image_mode(image, "RGB").tobytes() == bytes([255, 255, 255, 1, 2, 3])
    assert convert_image_mode(image, "RGB", [7, 0, 0]).getpixel((0, 0)) == (7, 0, 0)
    assert convert_image_mode(image, "L").mode == "L"


def test_an_asset_comes_from_the_cache_and_else_from_the_bucket(tmp_path, monkeypatch):
    bucket = tmp_path / "bucket"
    cache = tmp_path / "vllm_public_assets"
    bucket.mkdir()
    cache.mkdir()
    monkeypatch.setenv("VLLM_ASSETS_CACHE", str(tmp_path))
    monkeypatch.setattr(image_assets, "_BUCKET_URL", bucket.as_uri())
    asset = image_assets.ImageAsset("stop_sign")
    with pytest.raises(ValueError, match=r"Save a picture as .*stop_sign\.jpg"):
        asset.pil_image_ext("jpg")
    picture(30, 20).save(bucket / "stop_sign.jpg")
    assert asset.pil_image.size == (30, 20)
    picture(10, 40).save(cache / "stop_sign.jpg")
    assert asset.pil_image.size == (10, 40)


def test_what_lorgnette_lacks_says_so():
    with pytest.raises(ValueError, match="reads no video"):
        VideoAsset(name="baby_reading", num_frames=16)
    assert get_chat_template_fallback_path("openvla", "name") is None
    assert current_platform.is_cpu() != torch.cuda.is_available()
