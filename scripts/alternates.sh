# shellcheck shell=bash
# Debian's builds of the drivers and the shader compiler, which are older or poorer than the default toolchain's and
# so exercise the fallback paths.

# use_alternate NAME: install it if need be, and point the environment at it.
use_alternate() {
  case $1 in
    mesa | swiftshader | glslang) has apt-get || fail "test-with takes its drivers from apt, which is not here" ;;
    *) fail "test-with takes mesa, swiftshader or glslang, not '$1'" ;;
  esac
  case $1 in
    mesa)
      apt_install mesa-vulkan-drivers >&2
      use_only_driver /usr/share/vulkan/icd.d/lvp_icd*.json ;;
    swiftshader)
      apt_install chromium-common >&2
      use_only_driver /usr/lib/chromium/vk_swiftshader_icd.json ;;
    glslang)
      apt_install glslang-tools >&2
      export EXECUTORCH_VULKAN_GLSLANG=/usr/bin/glslangValidator ;;
  esac
}

use_only_driver() {
  [ -f "$1" ] || fail "the package holds no $1"
  unset VK_DRIVER_FILES VK_ADD_DRIVER_FILES
  export VK_ICD_FILENAMES=$1
}
