cmake_minimum_required(VERSION 3.18)
project(stream LANGUAGES CXX)

find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h HINTS ENV TENSORRT_ROOT PATH_SUFFIXES include REQUIRED)
find_library(TENSORRT_LIBRARY nvinfer HINTS ENV TENSORRT_ROOT PATH_SUFFIXES lib REQUIRED)
find_path(CUDA_INCLUDE_DIR cuda_runtime_api.h HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include REQUIRED)
find_library(CUDA_LIBRARY cudart HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES lib64 lib REQUIRED)

add_executable(stream main.cpp)
target_compile_features(stream PRIVATE cxx_std_17)
target_include_directories(stream SYSTEM PRIVATE "${TENSORRT_INCLUDE_DIR}" "${CUDA_INCLUDE_DIR}")
target_link_libraries(stream PRIVATE "${TENSORRT_LIBRARY}" "${CUDA_LIBRARY}")
