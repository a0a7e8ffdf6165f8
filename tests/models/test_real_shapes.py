import pytest

from benchmarks.dummy_models import CONFIGS
from benchmarks.shapes import measure_apart

SMALLEST_PROMPT = {
    "LightOnOCR-1B": 16,
    "Ovis1.6-Gemma2-9B": 199,
}  # of image rows; the others have at least 256


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in CONFIGS if name != "H2OVL-Mississippi-2B"]
)  # its tower is the 800M's
def test_each_published_shape_answers_an_image_within_14_gb(name):
    result = measure_apart(name, (100, 100), tokens=2)
    assert result["Prompt tokens"] > SMALLEST_PROMPT.get(name, 256)
    assert result["Peak memory, GB"] < 14
