#!/bin/sh
# Away from the checkout: install a wheel that is built from the sdist, and then the sdist with no compiler.
# Both must do the main job with the same bytes, and a type checker must see the package's types.
set -eu

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$PYTHON" -m venv env
env/bin/python -m pip install --quiet build mypy
env/bin/python -m build --outdir dist "$root" > build.log 2>&1 || { cat build.log; exit 1; }

env/bin/python -m pip install --quiet dist/*.whl
env/bin/python "$root/scripts/main_job.py" native "$work/env/bin/tokcli" > native.hash
env/bin/mypy --strict -c 'import tokcli, typing; typing.assert_type(tokcli.load("a").encode("b"), list[int])'

env/bin/python -m pip uninstall --quiet --yes tokcli
CC=/bin/false CXX=/bin/false env/bin/python -m pip install --quiet --no-cache-dir dist/*.tar.gz
env/bin/python "$root/scripts/main_job.py" python > python.hash
cmp native.hash python.hash
echo "The wheel and the install with no compiler both work."
