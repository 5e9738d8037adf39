#!/bin/sh
# This cross-compiles the kernels for 64-bit Arm, and runs their tests under emulation, which says nothing about speed.
# It needs Debian's g++-aarch64-linux-gnu and qemu-user, and micromamba for an Arm Python from conda-forge.
set -eu
cd "$(dirname "$0")/.."
arm=$PWD/build/arm

if [ ! -d "$arm/packages" ]; then
    micromamba create --quiet --yes --prefix "$arm/python" --platform linux-aarch64 --override-channels -c conda-forge python=3.11
    python -m pip install --quiet --target "$arm/nanobind" nanobind
    python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > "$arm/requirements"
    python -m pip install --quiet --target "$arm/packages" --python-version 3.11 --only-binary :all: \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 -r "$arm/requirements" pytest hypothesis tiktoken tokenizers==0.23.3
fi

nanobind=$arm/nanobind/nanobind
export flags="-std=c++20 -O2 -fPIC -fvisibility=hidden -fno-strict-aliasing -DNDEBUG -Itokcli/engine/kernels/src
    -I$arm/python/include/python3.11 -I$nanobind/include -I$nanobind/ext/robin_map/include"
ls tokcli/engine/kernels/src/python/*.cpp "$nanobind/src/nb_combined.cpp" |
    xargs -P "$(nproc)" -I {} sh -c 'aarch64-linux-gnu-g++ $flags -c "$1" -o "$2/$(basename "$1").o"' sh {} "$arm"
aarch64-linux-gnu-g++ -shared "$arm"/*.o -o "$arm/_native.so"

PYTHONPATH=$PWD:$arm/packages TOKCLI_BACKEND=native TOKCLI_TEST_SEEDS="0 10" \
    exec qemu-aarch64 -L /usr/aarch64-linux-gnu "$arm/python/bin/python3.11" scripts/with_kernels.py "$arm/_native.so" \
    pytest --quiet tests/engine/test_fast_paths.py tests/engine/test_short_cuts.py tests/training/test_parity.py::test_the_merges_are_those_of_tokenizers
