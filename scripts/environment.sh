# Sourced by the other scripts. `use_environment LEG [REQUIREMENTS...]` makes
# .venvs/LEG if need be, installs faketools and the named files of requirements/
# into it, and puts it first on PATH. LEG is `default`, `minimum`, `oldest`, `newest` or
# `latest`; a suffix, as in `newest-tpu`, gives the same JAX an environment of its own.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
# Nothing is compiled when it is installed, so Python must keep what it compiles later.
unset PYTHONDONTWRITEBYTECODE

# Prints the first interpreter whose minor version is between $1 and $2.
find_python() {
  local candidate
  local fits="import sys, ensurepip; sys.exit(not (3, $1) <= sys.version_info[:2] <= (3, $2))"
  for candidate in ${PYTHON:-python3 python3.{14,13,12,11} \
    $(ls -rd "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python 2>/dev/null)}; do
    if "$candidate" -c "$fits" 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "error: found no Python from 3.$1 to 3.$2; set PYTHON to the path of one" >&2
  return 1
}

use_environment() {
  local leg=$1 lowest=11 highest=99 python name
  shift
  case ${leg%%-*} in
    minimum) highest=11; set -- minimum "$@" ;;
    oldest) highest=11; set -- oldest "$@" ;;
    newest | latest) lowest=12; set -- "${leg%%-*}" "$@" ;;
  esac
  local folder=$PWD/.venvs/$leg
  if [ ! -x "$folder/bin/pip" ]; then
    python=$(find_python $lowest $highest)
    "$python" -m venv --clear "$folder"
  fi
  export PATH=$folder/bin:$PATH
  local arguments=(--editable .) files=(setup.cfg)
  for name in "$@"; do
    arguments+=(--requirement "requirements/$name.txt")
    files+=("requirements/$name.txt")
  done
  local stamp=$folder/installed-$(cat "${files[@]}" | cksum | tr ' ' -)
  if [ ! -e "$stamp" ]; then
    echo "Installing into .venvs/$leg" >&2
    python -m pip install --quiet --disable-pip-version-check --no-compile "${arguments[@]}"
    touch "$stamp"
  fi
}
