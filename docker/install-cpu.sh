#!/bin/sh
# Turns a bare Debian 12 into the CPU image. Run it as root, with the source tree as its argument.
set -eu
source=$1

apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    ca-certificates libpython3.11 python3-venv tini
rm -rf /var/lib/apt/lists/*

python3 -m venv /opt/bulkhead
install() {
    /opt/bulkhead/bin/pip install --no-cache-dir --constraint "$source/constraints.txt" "$@"
}
# The torch on PyPI brings several gigabytes of CUDA libraries.
install --no-deps --index-url "${TORCH_INDEX_URL:-https://download.pytorch.org/whl/cpu}" torch
install "${source}[server,openai]"
# Its headers and test programs are of no use without a compiler.
(cd /opt/bulkhead/lib/python3.11/site-packages/torch && rm -rf include test)

useradd --uid 10001 --user-group --create-home bulkhead
