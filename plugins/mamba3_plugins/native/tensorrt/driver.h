// DRIVER(cuInit, 0) calls the CUDA driver, and throws std::runtime_error if the call fails. The driver is
// opened on first use, so that the library loads and registers on a machine that has none.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

// cuda.h renames some functions with macros, so a name is expanded before it is quoted.
#define QUOTE(name) #name
#define DRIVER(function, ...)                                                                                \
  [&] {                                                                                                      \
    static const auto call = reinterpret_cast<decltype(&function)>(mamba3::find_in_driver(QUOTE(function))); \
    mamba3::check_status(call(__VA_ARGS__), #function);                                                      \
  }()

namespace mamba3 {

inline void* find_in_driver(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) throw std::runtime_error("no NVIDIA driver was found (libcuda.so.1)");
  if (void* const function = dlsym(driver, name)) return function;
  throw std::runtime_error(std::string("the NVIDIA driver has no ") + name +
                           ": it must support CUDA 12 or later");
}

inline void check_status(CUresult status, const char* function) {
  if (status == CUDA_SUCCESS) return;
  const char* name = nullptr;
  reinterpret_cast<decltype(&cuGetErrorName)>(find_in_driver("cuGetErrorName"))(status, &name);
  throw std::runtime_error(function + (" failed with " + (name ? name : std::to_string(status))));
}

}  // namespace mamba3
