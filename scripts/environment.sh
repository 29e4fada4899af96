# shellcheck shell=bash
# The variables that ./dev's commands run under. Reads the disk and changes nothing on it.

VENV=$ROOT/.venv
TOOLCHAIN=$ROOT/.toolchain
ZIG=$ROOT/build/zig

# prepend VARIABLE FOLDER; a nested ./dev adds nothing twice.
prepend() {
  local old=${!1:-}
  case $old in
    "$2" | "$2":*) ;;
    *) export "$1=$2${old:+:$old}" ;;
  esac
}

has_conda_toolchain() { [ -d "$TOOLCHAIN/conda-meta" ]; }

has_gpu() {
  local node
  for node in /dev/dri/renderD* /dev/nvidiactl /dev/dxg /dev/kgsl-3d0 /dev/mali0; do
    [ ! -e "$node" ] || return 0
  done
  return 1
}

# use_driver MANIFEST, unless the caller chose one.
use_driver() {
  [ -f "$1" ] && [ -z "${VK_ICD_FILENAMES:-}${VK_DRIVER_FILES:-}" ] || return 0
  if has_gpu; then
    # Beside the system's drivers, for a GPU that has none for Vulkan. The runtime prefers the GPU.
    prepend VK_ADD_DRIVER_FILES "$1"
  else
    export VK_ICD_FILENAMES=$1
  fi
}

# use_prefix FOLDER: find programs, libraries, CMake packages and Vulkan layers there.
use_prefix() {
  prepend PATH "$1/bin"
  prepend CMAKE_PREFIX_PATH "$1"
  prepend VK_ADD_LAYER_PATH "$1/share/vulkan/explicit_layer.d"
  if [[ $OSTYPE == darwin* ]]; then
    prepend DYLD_FALLBACK_LIBRARY_PATH "$1/lib"
  else
    # Otherwise torch loads the system's older libstdc++ first, and the validation layer fails to load.
    prepend LD_LIBRARY_PATH "$1/lib"
  fi
}

enter_environment() {
  local manifest
  if has_conda_toolchain; then
    use_prefix "$TOOLCHAIN"
    for manifest in "$TOOLCHAIN"/{share,etc}/vulkan/icd.d/*.json; do use_driver "$manifest"; done
  elif [[ $OSTYPE == darwin* ]] && command -v brew >/dev/null; then
    local prefix=${HOMEBREW_PREFIX:-$(brew --prefix)}
    use_prefix "$prefix"
    # Last, so that only clang-tidy comes from Homebrew's LLVM and the compiler stays Apple's.
    export PATH=$PATH:$prefix/opt/llvm/bin
  fi
  prepend PATH "$VENV/bin"
  export PATH=$PATH:$ZIG/bin VIRTUAL_ENV=$VENV
}
