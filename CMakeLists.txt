# The masking kernel of the TensorRT runner. setup.py runs this build. To run it manually in a checkout:
#   cmake -S . -B build/kernels && cmake --build build/kernels && cmake --install build/kernels --prefix .
cmake_minimum_required(VERSION 3.18)

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90)  # A100, RTX 4090, H100, and PTX for later GPUs
endif()
set(CMAKE_BUILD_TYPE Release CACHE STRING "")

project(hrvrl_fast_kernels LANGUAGES CUDA)

add_library(region_mask MODULE kernels/region_mask.cu)
set_target_properties(region_mask PROPERTIES
  CUDA_STANDARD 17
  CUDA_RUNTIME_LIBRARY Static  # so that it needs only the driver at run time
  CUDA_VISIBILITY_PRESET hidden
  PREFIX ""
  SUFFIX ".cuda.so"  # Python does not import a file with this suffix as an extension module
)
install(TARGETS region_mask DESTINATION hrvrl_fast/engines/tensorrt)
