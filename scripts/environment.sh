# Sourced by the other scripts: moves to the checkout's root, makes or reuses .venv, and defines helpers.
# shellcheck shell=bash

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# Most installed modules are never imported, so pip compiles none, and Python must keep the bytecode of the others.
unset PYTHONDONTWRITEBYTECODE

fail() {
    echo "error: $*" >&2
    exit 1
}

# Prints 12 or 13: the CUDA of a framework in .venv, else the newest that the driver runs. Nothing without a usable GPU.
cuda_major() {
    local major built
    nvidia-smi -L 2>/dev/null | grep '^GPU ' >/dev/null || return 0
    major=$(nvidia-smi | sed -n 's/.*CUDA[A-Za-z ]* Version: *\([0-9][0-9]*\).*/\1/p')
    if [[ -z $major ]] || ((major < 12)); then
        echo "The NVIDIA driver does not report CUDA 12 or later: going on without the GPU." >&2
    else
        built=$(.venv/bin/python -c 'import runpy
if build := runpy.run_path("cupy_act/_cuda/install.py")["framework_build"](): print(build[1])')
        echo "${built:-$((major > 13 ? 13 : major))}"
    fi
}

# Runs `pip install`, unless these arguments were already installed with the present packaging files.
pip_install() {
    local stamp
    stamp=.venv/.installed-$({ echo "$PWD" "$@" && cat setup.cfg pyproject.toml; } | cksum | cut -d' ' -f1)
    [[ -e $stamp ]] && return
    echo "Installing into .venv: $*" >&2
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --no-compile "$@"
    touch "$stamp"
}

make_venv() {
    local python
    for python in ${PYTHON:+"$PYTHON"} python3 python3.13 python3.12 python3.11 python; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            "$python" -m venv .venv || fail "could not make .venv (on Debian and Ubuntu, install python3-venv)"
            return
        fi
    done
    fail "Python 3.11 or later is needed; if it is not on PATH, set PYTHON to it"
}

[[ -x .venv/bin/python && -x .venv/bin/pip ]] || make_venv
