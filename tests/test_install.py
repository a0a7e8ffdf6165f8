"""What users install works away from the checkout, with its own kernels and environment."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_converts_a_page(tmp_path, form):
    def run(*command):
        return subprocess.run(
            command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    run(sys.executable, "-m", "venv", "env")
    package = f"git+{ROOT.as_uri()}"
    if form == "wheel":
        run("env/bin/pip", "wheel", "--no-deps", ROOT)
        (package,) = tmp_path.glob("*.whl")
    run("env/bin/pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", package)
    packages = run("env/bin/pip", "list")
    assert not {"transformers", "ray"} & set(packages.split())
    extras = {"lorgnette[ray]": ["--ray"]}
    if "+cpu" in packages:  # torch's CUDA build brings Triton by itself.
        assert "triton" not in packages.split()
        extras["lorgnette[cuda]"] = ["--device", "cuda"]
    for extra, flags in extras.items():
        command = ["env/bin/lorgnette", "convert", ROOT / "examples/page.pdf", *flags]
        refused = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert refused.returncode == 2 and extra in refused.stderr
    command = ["env/bin/lorgnette", "train", "rows.csv", "-o", "adapter"]
    refused = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert refused.returncode == 2 and "lorgnette[train]" in refused.stderr
    markdown = run("env/bin/lorgnette", "convert", ROOT / "examples/page.pdf")
    assert "A Short Guide to Lenses" in markdown and "| Sewing" in markdown
