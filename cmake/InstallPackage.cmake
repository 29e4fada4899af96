# Installs the library, its header and the CMake package that defines executorch_vulkan::backend.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/executorch_vulkan)
install(TARGETS executorch_vulkan_backend EXPORT executorch_vulkan-targets)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/runtime/include/ TYPE INCLUDE)
if(EXECUTORCH_VULKAN_RUNNER)
  install(TARGETS executorch-vulkan-runner)
endif()

# An ExecuTorch that is built in the same project is not a package that ours could refer to.
get_target_property(executorch_is_installed ${EXECUTORCH_CORE} IMPORTED)
if(executorch_is_installed)
  install(EXPORT executorch_vulkan-targets NAMESPACE executorch_vulkan:: DESTINATION ${package_dir})
  configure_file(${CMAKE_CURRENT_LIST_DIR}/executorch_vulkan-config.cmake.in executorch_vulkan-config.cmake @ONLY)
  write_basic_package_version_file(executorch_vulkan-config-version.cmake COMPATIBILITY SameMinorVersion)
  install(FILES ${PROJECT_BINARY_DIR}/executorch_vulkan-config.cmake
                ${PROJECT_BINARY_DIR}/executorch_vulkan-config-version.cmake DESTINATION ${package_dir})
endif()
