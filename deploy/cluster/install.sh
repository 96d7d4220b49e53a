#!/usr/bin/env bash
# Installs the newest uploaded clserve wheel on a node: install.sh head|worker. PYTHON names the interpreter.
set -euo pipefail
role=${1:?give head or worker}
cd ~/.clserve-node

fail() {
  echo "$(hostname): $1" >&2
  exit 1
}

wheel=
for file in wheels/clserve-*.whl; do
  if [[ $file -nt $wheel ]]; then wheel=$file; fi
done
[[ $wheel ]] || fail "found no wheel. In the checkout, run: pip wheel --no-deps --wheel-dir dist ."
command -v ld >/dev/null || fail "the CPU's OpenCL driver needs ld. Install binutils."

# venv installs pip last, so an environment without pip is incomplete.
[[ -e env/bin/pip ]] || "${PYTHON:-python3}" -m venv --clear env
pip=(env/bin/python -m pip --disable-pip-version-check --no-input)

# Forced, since a rebuilt wheel keeps its version number.
"${pip[@]}" install --quiet --force-reinstall --no-deps "$wheel"
# Ray refuses a node with another release, so a worker that starts weeks later still takes the head's versions.
if [[ $role == head ]]; then
  # A driver needs its cluster's exact version too, so the head takes that of the machine that launches it.
  if [[ -s wheels/ray.txt ]]; then
    "${pip[@]}" install --quiet --constraint wheels/ray.txt "${wheel}[default]"
  else
    echo "$(hostname): dist/ray.txt is missing, so this Ray may differ from yours. See docs/deploy.md." >&2
    "${pip[@]}" install --quiet "${wheel}[default]"
  fi
  "${pip[@]}" list --format=freeze --exclude clserve >versions.txt
else
  "${pip[@]}" install --quiet --constraint versions.txt "${wheel}[default]"
fi

# Ray's launcher calls plain `ray` and `python`, after reading this file.
activate='source ~/.clserve-node/env/bin/activate'
grep -qsxF "$activate" ~/.bashrc || printf '\n%s\n' "$activate" >>~/.bashrc
