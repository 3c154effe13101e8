#!/usr/bin/env bash
# Build the kernel for 64-bit ARM, and run its tests in Debian's Python for ARM, under qemu-user.
# It needs Debian 12 with qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
set -euo pipefail
python=$(realpath --no-symlinks "$1")
project=$(realpath "$(dirname "$0")/..")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

mkdir -p lists/partial root
apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oAPT::Sandbox::User=root
    -oDir::State::Lists="$folder/lists" -oDir::Cache="$folder")
"${apt[@]}" update
"${apt[@]}" download python3.11-minimal libpython3.11-{minimal,stdlib,dev} libc6 libgcc-s1 \
    libstdc++6 libexpat1 zlib1g libssl3 libffi8 libbz2-1.0 liblzma5 libuuid1 libsqlite3-0
for package in *.deb; do dpkg -x "$package" root; done

"$python" -m uv pip install --quiet --target site --only-binary :all: --python-version 3.11 \
    --python-platform aarch64-manylinux_2_28 -c "$project/constraints.txt" \
    -r "$project/pyproject.toml" hypothesis psutil pytest pytest-timeout tensorstore xarray
cp -r "$project"/{featurestore,featurestore.egg-info,tests,pyproject.toml} .
aarch64-linux-gnu-gcc -std=c11 -O3 -Wall -Werror -shared -fPIC -Iroot/usr/include{,/python3.11} \
    featurestore/_format/c/*.c -o featurestore/_format/_kernel.abi3.so

arm=(env PYTHONPATH=site PYTHONHOME="$folder/root/usr" qemu-aarch64 -cpu neoverse-n1 -L root
    root/usr/bin/python3.11)
"${arm[@]}" -m featurestore --version | grep "ARM CRC"
# The sanitizers do not run under qemu-user.
"${arm[@]}" -m pytest -q tests/core/test_kernel.py -k "not sanitizers"
