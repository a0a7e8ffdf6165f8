import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from lorgnette.ops.interface import NumberFormat
from lorgnette.ops.native import Native, usable_levels


def test_every_level_that_users_can_select_is_under_test():
    """`make test` builds the emulated level, so that AVX-512 kernels also run on a CPU that lacks them."""
    expected = {"portable", "avx512_emulated"} | (
        {"avx2"} if platform.machine() == "x86_64" else set()
    )
    assert expected <= set(usable_levels())


def test_the_best_level_is_the_default_and_the_environment_can_lower_it(monkeypatch):
    monkeypatch.delenv("LORGNETTE_CPU_LEVEL", raising=False)
    if Path("/proc/cpuinfo").exists():
        flags = Path("/proc/cpuinfo").read_text().split()
        best = (
            "AVX-512 VNNI" if "avx512_vnni" in flags else "AVX2" if "avx2" in flags else "portable"
        )
        assert best in Native().description
    monkeypatch.setenv("LORGNETTE_CPU_LEVEL", "portable")
    assert "portable" in Native().description
    monkeypatch.setenv("LORGNETTE_CPU_LEVEL", "sse9")
    with pytest.raises(ValueError, match=r"LORGNETTE_CPU_LEVEL=sse9.*portable"):
        Native()


@pytest.mark.skipif(
    "avx512" not in usable_levels(), reason="needs the real instructions to compare with"
)
def test_the_emulation_gives_the_bits_of_the_real_instructions():
    x, weight, down, up = (
        torch.randn(50, 130),
        torch.randn(384, 130) / 8,
        torch.randn(4, 130),
        torch.randn(384, 4) / 9,
    )

    def compute(ops, number_format):
        y = ops.linear(
            x,
            [ops.projection(ops.matrix([weight], number_format=number_format), (down, up))],
            activation="gelu_tanh",
        )
        return ops.attention(*y.chunk(3, dim=1), 64, 0.125, number_format=number_format)

    for number_format in NumberFormat:
        assert torch.equal(
            compute(Native("avx512"), number_format),
            compute(Native("avx512_emulated"), number_format),
        )


@pytest.mark.slow
@pytest.mark.skipif(
    not shutil.which("aarch64-linux-gnu-g++"), reason="needs Debian's g++-aarch64-linux-gnu"
)
def test_the_portable_level_compiles_for_arm(tmp_path):
    source = Path(__file__).parents[2] / "csrc/level.cpp"
    flags = ["-std=c++17", "-O3", "-Wall", "-Werror", "-DLEVEL=portable"]
    subprocess.run(
        ["aarch64-linux-gnu-g++", *flags, "-c", source, "-o", tmp_path / "level.o"], check=True
    )
    assert (
        int.from_bytes((tmp_path / "level.o").read_bytes()[18:20], "little") == 183
    )  # ELF's number for AArch64
