# shellcheck shell=bash
# Sourced by `nix develop`: shows the NVIDIA driver to Nix's Python, then builds and enters a
# virtual environment with `make env`.

# Links the driver's libraries into a folder. The host's whole folder would shadow Nix's glibc.
rafters_link_driver() {
  local source library
  local sources=(/run/opengl-driver/lib /usr/lib/wsl/lib /usr/local/nvidia/lib64
    /usr/lib/x86_64-linux-gnu /usr/lib64 /usr/lib)
  [ -z "${RAFTERS_DRIVER_DIR:-}" ] || sources=("$RAFTERS_DRIVER_DIR")
  for source in "${sources[@]}"; do
    [ -e "$source/libcuda.so.1" ] || continue
    source=$(cd "$source" && pwd)
    mkdir -p "$1"
    find "$1" -xtype l -delete # left by a driver that has since been upgraded
    for library in "$source"/libcuda.so* "$source"/libnvidia-*.so*; do
      [ ! -e "$library" ] || ln -sfn "$library" "$1/"
    done
    return 0
  done
  echo "rafters: no libcuda.so.1 in ${sources[*]}; if there is a GPU, set RAFTERS_DRIVER_DIR" >&2
  return 1
}

rafters_enter() {
  local root=$PWD
  until [ -e "$root/requirements.lock" ] && [ -e "$root/nix/shell-hook.sh" ]; do
    if [ -z "$root" ]; then
      echo "rafters: run nix develop inside the checkout" >&2
      return 1
    fi
    root=${root%/*}
  done

  export LD_LIBRARY_PATH=$RAFTERS_NIX_LIBRARIES
  if rafters_link_driver "$root/.nix/driver"; then
    export LD_LIBRARY_PATH=$root/.nix/driver:$LD_LIBRARY_PATH
    export TRITON_LIBCUDA_PATH=$root/.nix/driver
  fi

  # The Makefile reads these. Each build of Python gets an environment of its own.
  export PYTHON=$RAFTERS_NIX_PYTHON/bin/python3 UV=uv VENV=.nix/${RAFTERS_NIX_PYTHON##*/}
  unset PYTHONPATH
  make --silent -C "$root" env >&2 || return
  export VIRTUAL_ENV=$root/$VENV PATH=$root/$VENV/bin:$PATH
}

rafters_enter || echo "rafters: this shell has the tools, but no Python environment" >&2
unset -f rafters_enter rafters_link_driver
