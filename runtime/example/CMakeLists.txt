# An app that uses the installed package: see docs/embedding.md.
cmake_minimum_required(VERSION 3.28)
project(run_model LANGUAGES CXX)

find_package(executorch_vulkan CONFIG REQUIRED)

add_executable(run_model run_model.cpp)
target_link_libraries(run_model PRIVATE executorch_vulkan::backend)

# ExecuTorch's wheel has Module and tensors in its one library; a source build has them apart.
if(TARGET extension_module_static)
  target_link_libraries(run_model PRIVATE executorch extension_module_static extension_tensor)
endif()
