#!/bin/bash
# This runs the sanitizers and the trial installs, each unless it has passed with the same files.
# .ci/passed records their hashes, so it needs no history, and a missing or stale record only makes the checks run.
set -euo pipefail
cd "$(dirname "$0")/.."
export CI=true # A run in which tests skip must not be recorded.

# The arguments are find's. The hash covers the files' names too.
hash_of() {
    find "$@" -type f ! -path '*/__pycache__/*' ! -name '*.so' -exec sha256sum {} + | LC_ALL=C sort | sha256sum | cut -c1-64
}

# The kernels' Python counts too, since it makes the tables that the C++ reads.
sanitizers=$(hash_of tokcli/engine/kernels CMakeLists.txt scripts/{sanitized.sh,with_kernels.py})
# Any file of the package that is not Python may be left out of a wheel or an sdist.
installs=$(hash_of tokcli ! -name '*.py')
installs+=-$(hash_of pyproject.toml CMakeLists.txt .gitignore scripts/{check_install.sh,main_job.py})

due=()
grep -qsx "sanitizers $sanitizers" .ci/passed || due+=(test-sanitized test-threads)
grep -qsx "installs $installs" .ci/passed || due+=(check-install)
if [ ${#due[@]} = 0 ]; then
    echo "The sanitizers and the trial installs have passed with these files."
    exit
fi
make --jobs 3 --output-sync=target "${due[@]}"
printf 'sanitizers %s\ninstalls %s\n' "$sanitizers" "$installs" > .ci/passed
echo "Commit .ci/passed, and these will not run again until their files change: ${due[*]}"
