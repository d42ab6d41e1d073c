#!/usr/bin/env bash
# Make .venv if it is needed, then train on every GPU. Takes all of train_ddp.py's flags: try --help.
set -euo pipefail

# Every user of this PC can read a command line, so a join code moves into the environment before the slow install.
words=("$@")
for ((at = 0; at < $#; at++)); do
  case "${words[at]} ${words[at + 1]:--}" in
    --join=[!\ ]*) HOMETRAIN_JOIN=${words[at]#*=} exec "$BASH" "$0" "${@:1:at}" "${@:at+2}" ;;
    "--join "[!-]*) HOMETRAIN_JOIN=${words[at + 1]} exec "$BASH" "$0" "${@:1:at}" "${@:at+3}" ;;
  esac
done

here=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
venv=$here/.venv

fail() {
  echo "error: $1" >&2
  exit 1
}

# The copy of requirements.txt is made last, so an install that was cut off is taken up again.
if [ ! -x "$venv/bin/python" ] || ! cmp -s "$here/requirements.txt" "$venv/requirements.txt"; then
  python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null ||
    fail "$python is not Python 3.10 or newer; install one, and name it in PYTHON if it is not python3"
  echo "Setting up $venv. This happens once, and torch is a few GB." >&2
  [ -x "$venv/bin/pip" ] && [ -x "$venv/bin/python" ] || "$python" -m venv "$venv" ||
    fail "cannot make $venv; on Debian or Ubuntu, run: sudo apt install python3-venv"
  # A Radeon or an old GeForce needs another build of torch than PyPI's. The next step keeps the one that it finds.
  torch=()
  while read -r word; do torch+=("$word"); done < <("$venv/bin/python" "$here/system/graphics.py")
  [ ${#torch[@]} -eq 0 ] || "$venv/bin/python" -m pip install "${torch[@]}" >&2 ||
    fail "pip could not install torch for this PC's card from ${torch[2]} (see above); check the network and the disk"
  "$venv/bin/python" -m pip install -r "$here/requirements.txt" >&2 ||
    fail "pip could not install requirements.txt (see above); check the network and the free disk space"
  cp "$here/requirements.txt" "$venv/requirements.txt"
fi

is_new='import asyncssh, sys; sys.exit([*map(int, asyncssh.__version__.split(".")[:2])] < [2, 24])'
if [[ -n ${HOMETRAIN_JOIN:-} || " $* " =~ \ --nnodes[\ =] ]] && ! "$venv/bin/python" -c "$is_new" 2>/dev/null; then
  echo "Installing asyncssh, which links the PCs." >&2
  "$venv/bin/python" -m pip install 'asyncssh>=2.24' >&2 ||
    fail "pip could not install asyncssh (see above); check the network"
fi

exec "$venv/bin/python" "$here/launch.py" "$@"
