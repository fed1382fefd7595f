#!/bin/sh
# Run uv with the given arguments. If it is not on PATH, install it into .uv first.
set -eu
command -v uv >/dev/null && exec uv "$@"

root=$(cd "$(dirname "$0")/.." && pwd)
target=$root/.uv
version=$(cat "$root/.python-version")

install_uv() {
    # Outside the project, a version manager's shim does not read .python-version, which it may be unable to satisfy.
    cd /
    if "$1" -m venv --clear "$target" >/dev/null 2>&1; then
        "$target/bin/python" -m pip install --quiet --only-binary :all: uv
    else
        "$1" -m pip --version >/dev/null 2>&1 && "$1" -m pip install --quiet --only-binary :all: --target "$target" uv
    fi
}

for interpreter in python3 "python$version" python; do
    [ -x "$target/bin/uv" ] || (install_uv "$interpreter") || continue
    exec "$target/bin/uv" "$@"
done
echo "error: uv is not installed, and no Python with pip could install it." >&2
echo "Install uv, or Python $version with pip, and run make again." >&2
exit 1
