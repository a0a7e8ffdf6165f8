"""The instruction levels: which are built, which is chosen, and that the emulated ones are true."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from lorgnette.ops.interface import NumberFormat
from lorgnette.ops.native import Native, usable_levels

ARM_COMPILER = "aarch64-linux-gnu-g++"


def best_level_name(cpu_flags):
    if "avx512_vnni" in cpu_flags:
        return "AVX-512 VNNI"
    if "avx_vnni" in cpu_flags:
        return "AVX-VNNI"
    if "avx2" in cpu_flags:
        return "AVX2"
    if "asimddp" in cpu_flags:
        return "NEON"
    return "portable"


def test_every_level_that_users_can_select_is_under_test():
    """`make test` builds the emulated levels, so that their kernels run on CPUs that lack them."""
    expected = {"portable", "avx512_emulated"}
    if platform.machine() == "x86_64":
        expected |= {"avx2", "avx_vnni_emulated"}
    else:
        expected.add("neon")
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


@pytest.mark.parametrize("level", ["avx512", "avx_vnni"])
@pytest.mark.parametrize("number_format", NumberFormat)
def test_the_emulation_gives_the_bits_of_the_real_instructions(level, number_format):
    if level not in usable_levels():
        pytest.skip(f"needs a CPU with {level} to compare with")
    x = torch.randn(50, 130)
    weight = torch.randn(384, 130) / 8
    down = torch.randn(4, 130)
    up = torch.randn(384, 4) / 9

    def compute(ops):
        projection = ops.projection(ops.matrix([weight], number_format=number_format), (down, up))
        q, k, v = ops.linear(x, [projection], activation="gelu_tanh").chunk(3, dim=1)
        return ops.attention(q, k, v, dim=64, scale=0.125, number_format=number_format)

    assert torch.equal(compute(Native(level)), compute(Native(f"{level}_emulated")))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which(ARM_COMPILER), reason="needs Debian's g++-aarch64-linux-gnu")
def test_the_neon_level_compiles_to_its_own_instructions():
    """on_arm.sh runs them, which takes too long for this suite."""
    source = Path(__file__).parents[2] / "csrc/level.cpp"
    flags = ["-std=c++17", "-O1", "-Wall", "-Werror", "-ffp-contract=off"]
    level = ["-DLEVEL=neon", "-DUSE_NEON", "-march=armv8.2-a+dotprod"]
    assembly = subprocess.check_output([ARM_COMPILER, *flags, *level, "-S", source, "-o", "-"])
    assert {b"sdot", b"fmla"} <= set(assembly.split())
