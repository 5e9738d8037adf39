#!/bin/sh
# Away from the checkout: install a wheel that is built from the sdist, then the sdist with no compiler, then a git URL.
# All must do the main job with the same bytes, and a type checker must see the package's types.
# An error in the C++ must fail the install.
set -eu

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
# The tests run the optimised kernels. Here it only matters that all their sources arrive and are built.
export CMAKE_ARGS="${CMAKE_ARGS-} -DCMAKE_CXX_FLAGS_RELEASE=-O0"

"$PYTHON" -m venv env
env/bin/python -m pip install --quiet build mypy
env/bin/python -m build --outdir dist "$root" > build.log 2>&1 || { cat build.log; exit 1; }

env/bin/python -m pip install --quiet dist/*.whl
env/bin/python "$root/scripts/main_job.py" native "$work/env/bin/tokcli" > native.hash
TOKCLI_PATCH=1 env/bin/python -c 'import sys; assert "tokcli" in sys.modules, "the start-up hook is missing"'
env/bin/mypy --strict -c 'import tokcli, typing; typing.assert_type(tokcli.load("a").encode("b"), list[int])'

env/bin/python -m pip uninstall --quiet --yes tokcli
CC=/bin/false CXX=/bin/false env/bin/python -m pip install --quiet --no-cache-dir dist/*.tar.gz
env/bin/python "$root/scripts/main_job.py" python > python.hash
TOKCLI_PATCH=1 env/bin/python -c 'import sys; assert "tokcli" in sys.modules, "the start-up hook is missing"'
cmp native.hash python.hash

tar -xzf dist/*.tar.gz
for source in tokcli-*/tokcli/engine/kernels/src/python/*.cpp; do echo '#error broken on purpose' > "$source"; done
if env/bin/python -m pip install --quiet --no-cache-dir ./tokcli-*/ > broken.log 2>&1; then
    echo "An error in the C++ did not fail the install." >&2
    exit 1
fi
grep -q 'broken on purpose' broken.log || { cat broken.log; exit 1; }

# A git URL installs the last commit, so it may differ from the working tree, and is compared only with itself.
if git -C "$root" rev-parse HEAD > /dev/null 2>&1; then
    for backend in native python; do
        env/bin/python -m pip uninstall --quiet --yes tokcli
        [ $backend = native ] || export CC=/bin/false CXX=/bin/false
        env/bin/python -m pip install --quiet --no-cache-dir "git+file://$root"
        env/bin/python "$root/scripts/main_job.py" $backend > $backend.hash
    done
    cmp native.hash python.hash
fi
echo "Every way to install works."
