#!/bin/sh
# Install with a compiler and without, away from the checkout. Both must do the main job, with the same bytes.
set -eu

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

check() {
    "$PYTHON" -m venv "$1"
    "$1/bin/python" -m pip install --quiet "$root"
    "$1/bin/tokcli" --version | grep -F "($1)"
    "$1/bin/tokcli" train "$root/corpora/prose.txt" --vocab-size 500 -o "$1.json"
    echo "Hello, wörld 猫" | "$1/bin/tokcli" encode -t "$1.json" | "$1/bin/tokcli" decode -t "$1.json" |
        grep -Fx "Hello, wörld 猫"
}

check native
export CC=/bin/false CXX=/bin/false
check python
cmp native.json python.json
