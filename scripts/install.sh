#!/bin/sh
# Usage: install.sh ENVIRONMENT REQUIREMENT...
# Install wheels at their locked versions into a virtual environment of the interpreter in .python-version.
set -eu
cd "$(dirname "$0")/.."
environment=$1
shift
version=$(cat .python-version)

scripts/uv.sh --version >/dev/null
if ! "$environment/bin/python" --version 2>/dev/null | grep -qF "Python $version."; then
    # uv downloads a missing interpreter; the limits make that fail within seconds without a network.
    if ! UV_HTTP_RETRIES=0 UV_HTTP_CONNECT_TIMEOUT=5 scripts/uv.sh venv --quiet --clear --python "$version" "$environment"; then
        echo "error: Python $version was not found and could not be downloaded." >&2
        echo "Install it (the package python$version, or: uv python install $version) and run make again." >&2
        exit 1
    fi
fi
scripts/uv.sh pip install --quiet --python "$environment" --constraints requirements.lock \
    --only-binary :all: --compile-bytecode "$@"
"$environment/bin/python" -m compileall -q src
