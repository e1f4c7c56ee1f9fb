#!/usr/bin/env bash
# Install this checkout into .venv, with the extras named in $1 (default: export). PYTHON picks the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."
extras=${1:-export}
tested_torch=2.13.0

if [ ! -x .venv/bin/pip ]; then
  "${PYTHON:-python3}" -m venv .venv
fi
pip() { .venv/bin/python -m pip --disable-pip-version-check "$@"; }

# Linux's default torch brings several GB of CUDA libraries. Take a CPU build from pip's own sources if they have
# one, else from PyTorch's through uv, unless pip has been told where packages must come from.
install_cpu_torch() {
  pip install --quiet "torch==$tested_torch+cpu" 2>/dev/null && return
  [[ ! $(pip config list) =~ index|find-links ]] && pip install --quiet uv &&
    .venv/bin/uv pip install --quiet --python .venv/bin/python --torch-backend cpu "torch==$tested_torch"
}

echo "Installing into .venv; the first time takes a few minutes" >&2
if nvidia-smi -L >/dev/null 2>&1; then
  # nvidia-smi's header names the newest CUDA that the driver supports.
  if [[ $(nvidia-smi) =~ CUDA\ Version:\ 12 ]]; then extras+=,cuda12; else extras+=,cuda; fi
elif [ "$(uname)" = Linux ] && ! pip show --quiet torch 2>/dev/null; then
  install_cpu_torch || echo "Found no CPU build of torch, so taking the default one" >&2
fi
pip install --quiet --editable ".[$extras]"
