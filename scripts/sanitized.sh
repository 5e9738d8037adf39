#!/bin/sh
# usage: sanitized.sh test | threads | fuzz SECONDS
# This builds the kernels apart from the usual build, and runs them under sanitizers: `threads` under ThreadSanitizer,
# and the others under the address and undefined-behaviour sanitizers.
set -eu
cd "$(dirname "$0")/.."

flags="-O1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
if [ "$1" = fuzz ]; then
    command -v clang++ > /dev/null || { echo "fuzzing needs clang++ and its sanitizer runtime" >&2; exit 1; }
    python -m pip install --quiet --group fuzz
    mkdir -p build/fuzz-corpus
    cat corpora/*.txt corpora/*.jsonl corpora/*.tsv | split -l 2 - build/fuzz-corpus/sample-
    export CC=clang CXX=clang++
    flags="$flags -fsanitize=fuzzer-no-link -fno-sanitize=vptr,function"
    runtime=$(python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so
elif [ "$1" = threads ]; then
    # The sanitizer does not see a memcpy that the compiler has expanded in place.
    flags="-O1 -fsanitize=thread -fno-builtin-memcpy"
    runtime="$(c++ -print-file-name=libtsan.so) $(c++ -print-file-name=libstdc++.so)"
else
    runtime="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)"
fi

target=build/$1
rm -rf "$target"
# A report needs only the line tables. The Debug build's own -g would add the variables, which are slow to track.
python -m pip install --quiet --no-deps --target "$target" . \
    -Ccmake.build-type=Debug -Ccmake.define.CMAKE_CXX_FLAGS_DEBUG=-g1 -Cinstall.strip=false "-Ccmake.define.CMAKE_CXX_FLAGS=$flags"
kernels=$(ls "$target"/tokcli/engine/kernels/_native*.so)

if [ "$1" = threads ]; then
    # The first report ends the run with status 66. GCC's runtime cannot map its memory among fully random addresses.
    exec setarch "$(uname -m)" --addr-no-randomize env LD_PRELOAD="$runtime" TSAN_OPTIONS="halt_on_error=1 exitcode=66" \
        TOKCLI_BACKEND=native python scripts/with_kernels.py "$kernels" pytest --quiet --capture=sys \
        tests/engine/test_threads.py
fi

# The interpreter leaks by design, and its own allocator would hide overruns of Python objects.
export LD_PRELOAD="$runtime" ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc
if [ "$1" = fuzz ]; then
    exec python scripts/with_kernels.py "$kernels" fuzz build/fuzz-corpus \
        -max_total_time="$2" -timeout=20 -max_len=600 -len_control=0 -rss_limit_mb=4000 \
        -artifact_prefix=build/
fi
# The sanitizer holds on to freed memory, so the test that measures it is left out.
export TOKCLI_TEST_SEEDS="0 40"
exec python scripts/with_kernels.py "$kernels" pytest --quiet --capture=sys \
    --deselect tests/engine/test_long_blocks.py::test_the_room_for_a_huge_document_is_given_back \
    tests/engine/test_kernel_tables.py tests/rows/test_streaming.py tests/engine/test_patterns.py tests/training/test_trainer.py \
    tests/engine/test_long_blocks.py tests/engine/test_row_decoder.py tests/corpus/test_small_files.py tests/corpus/test_tables.py \
    tests/engine/test_alignment.py tests/engine/test_row_kernels.py tests/api/test_calls.py::test_flat_arrays tests/api/test_calls.py::test_decoding_arrays \
    tests/engine/test_short_cuts.py tests/training/test_superwords.py::test_two_phases_are_exact_for_any_list_of_merges \
    tests/training/test_parity.py::test_the_merges_are_those_of_tokenizers \
    tests/engine/test_fast_paths.py tests/corpus/test_slices.py::test_bad_packed_counts_are_refused \
    tests/api/test_batches.py::test_packed tests/api/test_batches.py::test_long_documents_are_packed_in_parts \
    tests/formats/test_tiktoken.py::test_the_kernel_equals_its_definition tests/formats/test_sentencepiece.py::test_each_option \
    tests/jobs/test_inspect.py::test_the_counting_kernels_equal_their_definitions \
    tests/engine/test_random_pipelines.py tests/training/test_adapting.py::test_a_tight_budget_gives_the_same_result_on_both_backends
