// A libcuda.so.1 that runs kernels on the host twin, for the tests of C++ hosts. It holds its caller to the
// real driver's rules about contexts, capture and shared memory. With TWIN_PRINT set, it prints each launch.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <sstream>
#include <vector>

// A kernel's machine code is text here: see Twin.machine_code.
struct CUfunc_st {
  std::string entry, scheduler, library;
  size_t argument_bytes = 0;
  unsigned shared_limit = 48 << 10;
};

struct Work {
  CUfunction function;
  CUlaunchConfig config;
  std::vector<unsigned char> arguments;
};

struct CUgraph_st {
  std::vector<Work> work;
};

struct CUstream_st {
  CUgraph capture = nullptr;
};

namespace {
std::mutex mutex;
thread_local CUcontext current;
thread_local bool capturing;

template <class Object>
Object* make() {
  static std::deque<Object> all;
  const std::lock_guard lock(mutex);
  return &all.emplace_back();
}

CUresult run(const Work& work) {
  using Kernel = void (*)(const void*);
  const std::lock_guard lock(mutex);
  void* scheduler = dlopen(work.function->scheduler.c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* library = dlopen(work.function->library.c_str(), RTLD_NOW);
  if (!library) return CUDA_ERROR_FILE_NOT_FOUND;
  const auto grid = reinterpret_cast<const char* (*)(Kernel, const void*, unsigned, int, int)>(
      dlsym(scheduler, "twin_run"));
  const char* fault = grid(reinterpret_cast<Kernel>(dlsym(library, "entry")), work.arguments.data(),
                           work.config.gridDimX, work.config.blockDimX, work.config.sharedMemBytes);
  return fault ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

// For calls that need a context, and that a capture does not allow.
CUresult allowed() {
  return !current    ? CUDA_ERROR_INVALID_CONTEXT
         : capturing ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
                     : CUDA_SUCCESS;
}
}  // namespace

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult, const char** name) { return *name = nullptr, CUDA_ERROR_INVALID_VALUE; }
CUresult cuDeviceGet(CUdevice* device, int) { return *device = 0, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  return *context = CUcontext(1), CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }
CUresult cuCtxGetId(CUcontext, unsigned long long* id) { return *id = 1, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = 0, allowed(); }
CUresult cuStreamCreate(CUstream* stream, unsigned) { return *stream = make<CUstream_st>(), allowed(); }
CUresult cuStreamSynchronize(CUstream) { return allowed(); }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  return std::memcpy((void*)to, from, size), allowed();
}
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  return std::memcpy(to, (void*)from, size), allowed();
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  auto* block = make<std::vector<unsigned char>>();
  block->resize(size + 256, 0xff);
  return *address = (CUdeviceptr(block->data()) + 255) & ~255ull, allowed();
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0, CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  CUfunction function = make<CUfunc_st>();
  std::istringstream text(static_cast<const char*>(image));
  text >> function->entry >> function->argument_bytes >> function->scheduler >> function->library;
  return *module = CUmodule(function), text ? allowed() : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return *function = CUfunction(module), (*function)->entry == name ? allowed() : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) function->shared_limit = value;
  return allowed();
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
  const unsigned others = config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ;
  if (!current || !config->gridDimX || others != 1 || config->sharedMemBytes > function->shared_limit)
    return CUDA_ERROR_INVALID_VALUE;
  if (!config->hStream || !config->hStream->capture)
    return CUDA_ERROR_INVALID_HANDLE;  // the host always captures
  const auto* bytes = static_cast<const unsigned char*>(parameters[0]);
  config->hStream->capture->work.push_back({function, *config, {bytes, bytes + function->argument_bytes}});
  if (std::getenv("TWIN_PRINT")) {
    const bool overlap = config->numAttrs &&
                         config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                         config->attrs->value.programmaticStreamSerializationAllowed;
    std::printf("%s %u %u %u %d ", function->entry.c_str(), config->gridDimX, config->blockDimX,
                config->sharedMemBytes, overlap);
    for (size_t i = 0; i < function->argument_bytes; ++i) std::printf("%02x", bytes[i]);
    std::printf("\n");
  }
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  return stream->capture = make<CUgraph_st>(), capturing = true, CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return *graph = stream->capture, stream->capture = nullptr, capturing = false, CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return *executable = CUgraphExec(graph), allowed();
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream) {
  for (const Work& work : CUgraph(executable)->work)
    if (const CUresult status = run(work)) return status;
  return allowed();
}
