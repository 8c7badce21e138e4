#!/usr/bin/env bash
# prepare.sh LIBRARIES WORKSPACE [EXTRA...]: brings both directories up to date. Called by ./run.
set -eo pipefail
tools=$(dirname "$(realpath "$0")") libraries=$1 workspace=$2
root=$(dirname "$tools") log=$libraries/setup.log
shift 2

# run_step MARKER FINGERPRINT COMMAND...: run COMMAND unless it has succeeded with this fingerprint.
run_step() {
  local marker=$1.done fingerprint=$2 name=${1##*/} status
  shift 2
  [ "$(cat "$marker" 2>/dev/null)" = "$fingerprint" ] && return
  echo "run: preparing $name"
  rm -f "$marker"
  # Not in a condition, where bash would ignore the failure of all but COMMAND's last line.
  set +e
  (set -e; "$@") >"$log" 2>&1
  status=$?
  set -e
  if [ $status -ne 0 ]; then
    tail -n 30 "$log"
    echo "run: could not prepare $name; docs/guides/install.md says what is needed, and $log has the rest"
    exit 1
  fi
  echo "$fingerprint" >"$marker"
}

find_bundled_python() {
  # The default `python3` may be newer than ROS's wheels. From the clone, pyenv finds ours.
  cd "$root"
  local version_check='import sys; assert (3, 12) <= sys.version_info < (3, 15); print(sys.executable)'
  for python in "python$(cat .python-version)" python3 /usr/bin/python3; do
    "$python" -c "$version_check" 2>/dev/null && return
  done
  echo "Install Python $(cat .python-version): rclpy and ONNX Runtime have no builds for 3.15." >&2
  return 1
}

make_environment() {
  rm -rf "$libraries/venv" "$libraries"/*.done
  if [[ $FISHEYE_ROS = bundled-* ]]; then
    python=$(find_bundled_python)
    "$python" -m venv "$libraries/venv"
    source "$tools/environment.sh" "$libraries"
    bash "$tools/install_ros.sh"
  else
    python3 -m venv --system-site-packages "$libraries/venv"
    # The sourced ROS may live in a virtual environment, which the flag above does not reach.
    python3 -c 'import site; print(*site.getsitepackages(), sep="\n")' \
      >"$(echo "$libraries"/venv/lib/python3*/site-packages)/ros.pth"
  fi
}

install_libraries() {
  # TrackEval asks for the newest NumPy and a second OpenCV. Its metrics need only SciPy.
  if [[ ${*: -1} = trackeval* ]]; then
    pip install --no-deps "${@: -1}"
    set -- "${@:1:$#-1}"
  fi
  # ROS's messages were compiled against the NumPy that is there, so that one stays.
  pip install --constraint "$tools/constraints.txt" \
    "numpy==$(python -c 'import numpy; print(numpy.__version__)')" "$@"
}

list_requirements() {
  # The quoted names in one list of pyproject.toml, without starting Python at every run.
  awk "/^$1 = \[/ { on = 1 } on { print } on && /\]\$/ { exit }" "$root/pyproject.toml" |
    grep -o '"[^"]*"' | tr -d '"'
}

build_package() {
  rm -rf "$workspace/install"
  # CMake's cache belongs to one source directory and one set of messages.
  [ "$(cat "$workspace/build/fingerprint" 2>/dev/null)" = "$interfaces" ] || rm -rf "$workspace/build"
  colcon --log-base "$workspace/log" build --paths . --symlink-install --cmake-force-configure \
    --build-base "$workspace/build" --install-base "$workspace/install" \
    --cmake-args "-DPython3_EXECUTABLE=$VIRTUAL_ENV/bin/python3"
  echo "$interfaces" >"$workspace/build/fingerprint"
}

run_step "$libraries/ros" ready make_environment
source "$tools/environment.sh" "$libraries"

for list in dependencies "$@"; do
  mapfile -t packages < <(list_requirements "$list")
  run_step "$libraries/$list" "${packages[*]} $(cksum <"$tools/constraints.txt")" install_libraries "${packages[@]}"
done

cd "$root"
interfaces="$root $(cat CMakeLists.txt package.xml msg/*.msg srv/*.srv | cksum)"
# Files are installed as links, so only a change in their names needs another build.
files=$(find fisheye_perception config launch demo scripts -type f ! -name '*.pyc' | LC_ALL=C sort | cksum)
files+=" $(cksum <fisheye_perception/__init__.py)"  # CMakeLists.txt copies this one
run_step "$workspace/package" "$interfaces $files" build_package
