#!/bin/sh
# usage: fuzz_kernels.sh SECONDS
# This fuzzes the kernels without Python, under the address and undefined-behaviour sanitizers. It needs clang.
set -eu
cd "$(dirname "$0")/.."
corpus=build/fuzz-kernels-corpus
mkdir -p "$corpus"
clang++ -std=c++20 -O1 -g1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS \
    -I tokcli/engine/kernels/src scripts/fuzz_kernels.cpp -o build/fuzz-kernels

# The first byte of each seed chooses the parsers, and the last two are their flags.
seed() { printf '\005%s\001\001' "$2" > "$corpus/$1"; }
seed records "$(cat corpora/documents.jsonl)"
seed table "$(cat corpora/en-fr.tsv)"
seed tokenizer '{"model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"], "a b"]}}'
seed ranks 'YQ== 0
Yg== 1
YWI= 2
'
exec build/fuzz-kernels "$corpus" -max_total_time="$1" -max_len=1000 -timeout=20 -artifact_prefix=build/
