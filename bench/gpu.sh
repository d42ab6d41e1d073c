#!/usr/bin/env bash
# The CUDA tests and the benchmark, as one report, within 10 minutes. Try --help.
# The first time, it installs what the tests need. After that, or with PYTHON set, it needs no network.
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)

[ -n "${PYTHON:-}" ] || bash "$root/tests/run.sh" --version >&2
HF_HUB_OFFLINE=1 exec "${PYTHON:-$root/.venv/bin/python}" "$root/bench/gpu.py" "$@"
