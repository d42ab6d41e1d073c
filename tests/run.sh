#!/usr/bin/env bash
# Set up .venv with the test tools, and run the tests. Arguments go to pytest; --quick leaves out the slow ones.
set -euo pipefail
cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."

bash launch.sh --help >/dev/null # makes .venv
if ! cmp -s tests/requirements.txt .venv/test-requirements.txt; then
  .venv/bin/python -m pip install -r requirements.txt -r tests/requirements.txt
  cp tests/requirements.txt .venv/test-requirements.txt
fi
# Two at once, since a test of several ranks spends a third of its time waiting.
exec .venv/bin/python -m pytest -n 2 --dist loadfile "$@"
