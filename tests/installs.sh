#!/usr/bin/env bash
# Installs a wheel, and then the git URL, into a clean environment, and trains from each.
# The arguments are passed to pip, and start with `install`.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
cd "$temporary_directory"
export JAX_COMPILATION_CACHE_DIR=$temporary_directory/cache

(cd "$repository" && "$PYTHON" -m venv "$temporary_directory/env")  # where pyenv reads .python-version
# The wheel is built from a copy, since a build leaves files that the next build would include.
mkdir source
cp -r "$repository"/{purejaxrl,pyproject.toml,README.md,LICENSE} source
env/bin/pip wheel -q --no-deps -w dist ./source

for package in dist/*.whl "git+file://${repository// /%20}"; do
  env/bin/pip "$@" "$package"
  for file in py.typed __init__.pyi plots/__init__.pyi; do
    test -f env/lib/python*/site-packages/purejaxrl/$file
  done
  env/bin/purejaxrl train qlearning CliffWalking-v0 --no-progress --directory run | grep 'score -13'
  env/bin/purejaxrl plot run
  env/bin/pip uninstall -q -y purejaxrl
  rm -r run
done
