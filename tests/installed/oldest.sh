#!/usr/bin/env bash
# Installs the wheel, with the oldest version of each dependency that it declares, and tests it away from the checkout.
set -euo pipefail
home="$(mktemp -d)"
trap 'rm -rf "$home"' EXIT

"${PYTHON:-python3}" -m venv "$home/env"
source "$home/env/bin/activate"
pip install --quiet uv
uv pip install --quiet --resolution lowest-direct ".[calendars,cluster,sb3,tensorboard]"
uv pip freeze --quiet | grep == >"$home/oldest.txt"
uv pip install --quiet --constraint "$home/oldest.txt" hypothesis ipykernel lightgbm nbclient polars pytest

cp -r examples tests pyproject.toml "$home"
cd "$home"
TRADESIM_OLDEST=1 python -m pytest -q "$@"
