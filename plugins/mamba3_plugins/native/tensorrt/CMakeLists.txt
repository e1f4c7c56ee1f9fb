# The TensorRT plugin library. It needs the headers of TensorRT and CUDA, but no nvcc and no NVIDIA library.
cmake_minimum_required(VERSION 3.16)
project(mamba3_tensorrt LANGUAGES CXX)

find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h HINTS ENV TENSORRT_ROOT PATH_SUFFIXES include)
find_path(CUDA_INCLUDE_DIR cuda_runtime_api.h
  HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES include)
if(NOT EXISTS "${TENSORRT_INCLUDE_DIR}/NvInferRuntime.h")
  message(FATAL_ERROR "NvInferRuntime.h was not found: set TENSORRT_ROOT, or -DTENSORRT_INCLUDE_DIR")
endif()
if(NOT EXISTS "${CUDA_INCLUDE_DIR}/cuda_runtime_api.h")
  message(FATAL_ERROR "cuda_runtime_api.h was not found: set CUDA_HOME, or -DCUDA_INCLUDE_DIR")
endif()
if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Threads REQUIRED)
add_library(mamba3_tensorrt SHARED layer.cpp plugin.cpp program.cpp)
target_compile_features(mamba3_tensorrt PRIVATE cxx_std_17)
target_include_directories(mamba3_tensorrt SYSTEM PRIVATE "${TENSORRT_INCLUDE_DIR}" "${CUDA_INCLUDE_DIR}")
target_link_libraries(mamba3_tensorrt PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# TensorRT's registry keeps a pointer to the creator, so dlclose must not unload the library.
target_link_options(mamba3_tensorrt PRIVATE "LINKER:-z,nodelete" "LINKER:-z,defs")
set_target_properties(mamba3_tensorrt PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
