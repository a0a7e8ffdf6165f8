"""The instruction levels: which are built, which is chosen, and that the emulated one is true."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from lorgnette.ops.interface import NumberFormat
from lorgnette.ops.native import Native, usable_levels

ARM_COMPILER = "aarch64-linux-gnu-g++"
ELF_MACHINE_FIELD = slice(18, 20)
ELF_AARCH64 = 183


def best_level_name(cpu_flags):
    if "avx512_vnni" in cpu_flags:
        return "AVX-512 VNNI"
    if "avx2" in cpu_flags:
        return "AVX2"
    return "portable"


def test_every_level_that_users_can_select_is_under_test():
    """`make test` builds the emulated level, so that any CPU runs the AVX-512 kernels."""
    expected = {"portable", "avx512_emulated"}
    if platform.machine() == "x86_64":
        expected.add("avx2")
    assert expected <= set(usable_levels())


def test_the_best_level_is_the_default_and_the_environment_can_lower_it(monkeypatch):
    monkeypatch.delenv("LORGNETTE_CPU_LEVEL", raising=False)
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        assert best_level_name(cpuinfo.read_text().split()) in Native().description
    monkeypatch.setenv("LORGNETTE_CPU_LEVEL", "portable")
    assert "portable" in Native().description
    monkeypatch.setenv("LORGNETTE_CPU_LEVEL", "sse9")
    with pytest.raises(ValueError, match=r"LORGNETTE_CPU_LEVEL=sse9.*portable"):
        Native()


@pytest.mark.skipif(
    "avx512" not in usable_levels(), reason="needs the real instructions to compare with"
)
@pytest.mark.parametrize("number_format", NumberFormat)
def test_the_emulation_gives_the_bits_of_the_real_instructions(number_format):
    x = torch.randn(50, 130)
    weight = torch.randn(384, 130) / 8
    down = torch.randn(4, 130)
    up = torch.randn(384, 4) / 9

    def compute(ops):
        projection = ops.projection(ops.matrix([weight], number_format=number_format), (down, up))
        q, k, v = ops.linear(x, [projection], activation="gelu_tanh").chunk(3, dim=1)
        return ops.attention(q, k, v, dim=64, scale=0.125, number_format=number_format)

    assert torch.equal(compute(Native("avx512")), compute(Native("avx512_emulated")))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which(ARM_COMPILER), reason="needs Debian's g++-aarch64-linux-gnu")
def test_the_portable_level_compiles_for_arm(tmp_path):
    source = Path(__file__).parents[2] / "csrc/level.cpp"
    target = tmp_path / "level.o"
    flags = ["-std=c++17", "-O3", "-Wall", "-Werror", "-DLEVEL=portable"]
    subprocess.run([ARM_COMPILER, *flags, "-c", source, "-o", target], check=True)
    machine = int.from_bytes(target.read_bytes()[ELF_MACHINE_FIELD], "little")
    assert machine == ELF_AARCH64
