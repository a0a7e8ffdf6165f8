#!/usr/bin/env bash
# Builds the kernels for 64-bit ARM, and runs this folder's tests on them under qemu. Arguments go to
# pytest.
#
# It needs `make setup`, and Debian 12 with g++-aarch64-linux-gnu, qemu-user and mmdebstrap. The
# first run downloads about 250 MB into build/arm.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$PWD/build/arm
root=$work/root
export PATH=$PWD/.venv/bin:$PATH
mkdir -p "$work"

if [ ! -e "$work/downloaded" ]; then
  rm -rf "$root" "$work/packages"
  mmdebstrap --quiet --variant=extract --architectures=arm64 \
    --include=python3.11,libpython3.11-dev,libstdc++6 bookworm "$root"
  # qemu would follow the loader's absolute link out of the root.
  ln -sf aarch64-linux-gnu/ld-linux-aarch64.so.1 "$root/lib/"
  # Later releases of torch for ARM need 3 GB of CUDA libraries.
  python -m pip install --quiet --target "$work/packages" --only-binary :all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --no-deps \
    torch==2.10.0 numpy typing_extensions sympy mpmath pytest pluggy iniconfig packaging pygments
  touch "$work/downloaded"
fi

cmake -S . -B "$work/cmake" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" \
  -DPython_EXECUTABLE="$(command -v python)" -DPython_INCLUDE_DIR="$root/usr/include/python3.11" \
  -Dnanobind_DIR="$(python -m nanobind --cmake_dir)"
cmake --build "$work/cmake"

rm -rf "$work/src"
cp -r src "$work/src"
cp "$work"/cmake/_kernels*.so "$work/src/lorgnette/ops/_kernels.so"

# Neoverse N1, as in Graviton 2, is the oldest server core with sdot. The tests of test_levels.py
# are about the build that `make` installs.
PYTHONPATH=$work/src:$work/packages qemu-aarch64 -L "$root" -cpu neoverse-n1 \
  "$root/usr/bin/python3.11" -m pytest --confcutdir tests/ops tests/ops \
  --ignore tests/ops/test_levels.py "$@"
