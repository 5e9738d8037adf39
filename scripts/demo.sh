#!/bin/sh
# The main job, on the sample corpora and on the sources of the installed Python's library.
set -eu

corpora=$(cd "$(dirname "$0")/../corpora" && pwd)
library=$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cat "$corpora/prose.txt" "$corpora/code.txt" "$library"/*.py "$library"/*/*.py > corpus.txt

show() {
    printf '\n$ %s\n' "$1"
    sh -ec "$1"
}

show 'tokcli train corpus.txt --vocab-size 16000 --unit file --errors replace'
show 'echo "Hello, wörld 猫" | tokcli encode'
show 'echo "Hello, wörld 猫" | tokcli encode | tokcli decode'
show 'tokcli encode --format tokens --text "def main(): return self.value"'
show 'tokcli encode corpus.txt --errors bytes -o corpus.bin'
show 'tokcli decode corpus.bin --skip-special | cmp - corpus.txt && echo "The round trip gave the same bytes."'
show 'tokcli inspect --text "def main(): return 猫"'
show 'tokcli convert tokenizer.json ranks.tiktoken'
