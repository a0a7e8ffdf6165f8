"""Installs the build of torch that suits this machine into the environment that runs this.

On Linux, PyPI has only the CUDA build, which brings gigabytes of NVIDIA's libraries. The CPU build
is on PyTorch's own index. The Makefile runs this before it installs lorgnette, so it can use
nothing but the standard library.
"""

import argparse
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from http.client import HTTPException
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote
from urllib.request import urlopen

BUILDS = ("auto", "cpu", "cuda")
PROBE_SECONDS = 5


def pinned_version(constraints: Path) -> str:
    match = re.search(r"^torch==([\d.]+)$", constraints.read_text(), re.MULTILINE)
    if match is None:
        raise SystemExit(f"{constraints} does not pin torch. Add a line such as torch==2.13.0.")
    return match[1]


def installed_version() -> str | None:
    """Returns the version with its build, such as 2.13.0+cpu. PyPI's builds have no suffix."""
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return None


def has_nvidia_gpu() -> bool:
    """nvidia-smi comes with the driver, without which torch could not use a GPU anyway."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return listing.returncode == 0 and b"GPU" in listing.stdout


def index_lists(index: str, version: str) -> bool:
    """Whether the index answers within PROBE_SECONDS, and names that CPU build.

    pip itself would retry an index that cannot be reached for minutes.
    """
    pages = []

    def fetch() -> None:
        url = f"{index.removesuffix('/')}/torch/"
        with suppress(OSError, HTTPException), urlopen(url, timeout=PROBE_SECONDS) as response:
            pages.append(unquote(response.read()))

    # A socket's timeout covers neither the look-up of a name nor a host's several addresses.
    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    thread.join(PROBE_SECONDS)
    # A proxy may answer with a page of its own, so an answer alone shows nothing.
    return any(f"torch-{version}+cpu" in page for page in pages)


def pip_install(arguments: Sequence[str], constraints: Path) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--constraint", str(constraints)]
    if subprocess.run([*command, *arguments]).returncode != 0:
        raise SystemExit(
            "pip could not install torch; see above. Try again, or choose the other build with "
            "TORCH_BUILD=cpu or TORCH_BUILD=cuda."
        )


def install(build: str, cpu_index: str, constraints: Path) -> None:
    """If this installs nothing, torch comes from pip's usual index as lorgnette's dependency."""
    if sys.platform != "linux":
        if build == "cuda":
            raise SystemExit("TORCH_BUILD=cuda needs Linux. Leave it out.")
        return  # PyPI's builds for other systems have no CUDA in them.

    version = pinned_version(constraints)
    cpu_version = f"{version}+cpu"
    installed = installed_version() or ""
    if build == "auto" and installed.partition("+")[0] == version:
        return  # This keeps the build that an earlier TORCH_BUILD chose.
    if build == "cpu" and installed == cpu_version:
        return

    if build == "cuda" or (build == "auto" and has_nvidia_gpu()):
        # The pin matches every build of its version, so pip would otherwise keep a CPU build.
        pip_install([f"torch!={cpu_version}"], constraints)
    elif not cpu_index:
        if build == "cpu":
            pip_install([f"torch=={cpu_version}"], constraints)
    elif index_lists(cpu_index, version):
        # That index has only some of torch's dependencies, so they come later from the usual one.
        pip_install(["--no-deps", "--index-url", cpu_index, f"torch=={cpu_version}"], constraints)
    elif build == "cpu":
        raise SystemExit(
            f"Cannot get torch {cpu_version} from {cpu_index}. "
            "Name a mirror with TORCH_CPU_INDEX, or leave out TORCH_BUILD=cpu."
        )
    else:
        print(
            f"Cannot get torch's CPU build from {cpu_index}, so pip installs its usual build, "
            "which on PyPI is far larger.",
            file=sys.stderr,
        )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", metavar="TORCH_BUILD", choices=BUILDS, help=", ".join(BUILDS))
    parser.add_argument("cpu_index", metavar="TORCH_CPU_INDEX", help="the index with the CPU build")
    parser.add_argument("constraints", type=Path, help="the file that pins torch's version")
    args = parser.parse_args(argv)
    if args.cpu_index and not args.cpu_index.startswith(("https://", "http://")):
        parser.error(f"TORCH_CPU_INDEX is {args.cpu_index!r}. Give an http or https URL.")
    install(args.build, args.cpu_index, args.constraints)


if __name__ == "__main__":
    main()
