#!/usr/bin/env bash
# The CUDA tests and the GPU benchmark. Needs no network, and installs nothing.
set -euo pipefail
cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."
export HF_HUB_OFFLINE=1

python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "error: $python sees no CUDA GPU; name another interpreter in PYTHON" >&2
  exit 1
fi
status=0
"$python" -m pytest -q tests/test_cuda.py || status=$?
# Trainer needs accelerate.
against=$("$python" -c 'import accelerate' 2>/dev/null && echo "trainer textbook" || echo textbook)
# shellcheck disable=SC2086
"$python" bench/speed.py --random --accumulate 2 --against $against "$@"
exit $status
