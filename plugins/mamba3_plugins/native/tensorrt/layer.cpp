#include "layer.h"

#include <map>
#include <mutex>
#include <stdexcept>
#include <tuple>

#include "driver.h"

namespace mamba3 {
namespace {

// The id of the thread's context. Unlike a handle, it is never reused.
unsigned long long enter_context() {
  CUcontext context;
  DRIVER(cuInit, 0);
  DRIVER(cuCtxGetCurrent, &context);
  if (!context) {
    CUdevice device;
    DRIVER(cuDeviceGet, &device, 0);
    DRIVER(cuDevicePrimaryCtxRetain, &context, device);
    DRIVER(cuCtxSetCurrent, context);
  }
  unsigned long long id;
  DRIVER(cuCtxGetId, context, &id);
  return id;
}

int current_arch() {
  CUdevice device;
  int major, minor;
  DRIVER(cuCtxGetDevice, &device);
  DRIVER(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  DRIVER(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  return 10 * major + minor;
}

// Layers of one shape share their kernels. A kernel is never unloaded, since a CUDA graph may outlive a
// plugin.
CUfunction load(unsigned long long context, const Kernel& kernel) {
  static std::mutex mutex;
  static std::map<std::tuple<unsigned long long, std::string, std::string, unsigned>, CUfunction> loaded;
  const std::lock_guard lock(mutex);
  CUfunction& known = loaded[{context, kernel.entry, kernel.machine_code, kernel.shared_bytes}];
  if (!known) {
    CUmodule module;
    CUfunction function;
    DRIVER(cuModuleLoadData, &module, kernel.machine_code.data());
    DRIVER(cuModuleGetFunction, &function, module, kernel.entry.c_str());
    DRIVER(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
           kernel.shared_bytes);
    known = function;
  }
  return known;
}

Program read(const std::string& layer_field, const std::string& code_field) {
  if (code_field.empty())
    throw std::runtime_error(
        "the node carries no compiled kernels, as in an ONNX graph or an engine of an early release: "
        "build the engine with this release's `mamba3 build`");
  return {std::string_view(layer_field.c_str()), code_field};  // the text, without the null that ends it
}

}  // namespace

Layer::Layer(std::string layer, std::string code)
    : layer_field(std::move(layer)), code_field(std::move(code)), program(read(layer_field, code_field)) {
  const unsigned long long context = enter_context();
  if (const int arch = current_arch(); arch != program.arch)
    throw std::runtime_error("the engine's kernels are for sm_" + std::to_string(program.arch) +
                             ", and this GPU is sm_" + std::to_string(arch) + ": run `mamba3 build` on it");
  for (const Kernel& kernel : program.kernels) functions_.push_back(load(context, kernel));
}

void Layer::enqueue(const std::vector<Tensor>& tensors, const std::vector<const void*>& addresses,
                    void* workspace, CUstream stream) const {
  program.check(tensors);
  for (Launch& launch : program.launches(tensors[0].shape[0], tensors[0].shape[1], workspace, addresses)) {
    const Kernel& kernel = program.kernels[launch.kernel];
    CUlaunchAttribute overlap{};
    overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    overlap.value.programmaticStreamSerializationAllowed = 1;
    CUlaunchConfig config{};
    config.gridDimX = launch.blocks, config.blockDimX = kernel.threads;
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
    config.sharedMemBytes = kernel.shared_bytes, config.hStream = stream;
    if (launch.overlap) config.attrs = &overlap, config.numAttrs = 1;
    void* parameters[] = {launch.arguments.data()};
    DRIVER(cuLaunchKernelEx, &config, functions_[launch.kernel], parameters, nullptr);
  }
}

}  // namespace mamba3
