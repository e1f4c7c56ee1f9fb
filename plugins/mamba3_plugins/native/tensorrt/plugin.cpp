// TensorRT's side of the library: the plugin, its creator, and their registration. No other file includes
// TensorRT's headers, and the library links to none of NVIDIA's.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <memory>
#include <mutex>
#include <stdexcept>

#include "layer.h"

static_assert(NV_TENSORRT_MAJOR * 100 + NV_TENSORRT_MINOR >= 1003, "TensorRT 10.3 or later is needed");

namespace mamba3 {
namespace {
using namespace nvinfer1;

constexpr char NAME[] = "Mamba3Scan", VERSION[] = "1", NAMESPACE[] = "mamba3";
constexpr DataType TYPES[] = {DataType::kFLOAT, DataType::kHALF, DataType::kBF16, DataType::kINT32,
                              DataType::kINT64};  // by Type

// TensorRT's libraries in this process. Only the headers' major version counts, since the layout of the
// registry differs between 10 and 11.
std::vector<void*> tensorrt_libraries(bool may_load) {
  const std::string suffix = ".so." + std::to_string(NV_TENSORRT_MAJOR);
  std::vector<void*> found;
  for (const char* name : {"libnvinfer", "libnvinfer_lean"})
    if (void* library = dlopen((name + suffix).c_str(), RTLD_LAZY | RTLD_NOLOAD)) found.push_back(library);
  if (found.empty() && may_load)
    if (void* library = dlopen(("libnvinfer" + suffix).c_str(), RTLD_LAZY)) found.push_back(library);
  return found;
}

template <class Result>
Result* ask(void* library, const char* function) {
  const auto call = reinterpret_cast<Result* (*)()>(dlsym(library, function));
  return call ? call() : nullptr;
}

// To TensorRT's logger or, where there is none, to stderr.
void report(const char* cause) noexcept {
  char message[1024];
  std::snprintf(message, sizeof message, "%s: %s", NAME, cause);
  try {
    for (void* library : tensorrt_libraries(false))
      if (ILogger* logger = ask<ILogger>(library, "getLogger"))
        return logger->log(ILogger::Severity::kERROR, message);
  } catch (...) {
  }
  std::fprintf(stderr, "%s\n", message);
}

// What `work` returns or, if it throws, `failure`. No exception may reach TensorRT.
template <class Result, class Work>
Result guarded(Result failure, Work work) noexcept {
  try {
    return work();
  } catch (const std::exception& error) {
    report(error.what());
  } catch (...) {
    report("unknown error");
  }
  return failure;
}

Tensor tensor_of(const PluginTensorDesc& desc) {
  const DataType* type = std::find(std::begin(TYPES), std::end(TYPES), desc.type);
  if (type == std::end(TYPES) || desc.format != TensorFormat::kLINEAR)
    throw std::runtime_error("a tensor has a type or a format that the kernels don't take");
  return {Type(type - TYPES), {desc.dims.d, desc.dims.d + std::clamp(desc.dims.nbDims, 0, Dims::MAX_DIMS)}};
}

class Plugin final : public IPluginV3,
                     public IPluginV3OneCore,
                     public IPluginV3OneBuild,
                     public IPluginV3OneRuntime {
 public:
  Plugin(std::shared_ptr<const Layer> layer, bool live) : layer_(std::move(layer)), live_(live) {}

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }
  IPluginV3* clone() noexcept override { return new (std::nothrow) Plugin(layer_, live_); }
  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }
  const char* getPluginName() const noexcept override { return NAME; }
  const char* getPluginVersion() const noexcept override { return VERSION; }
  const char* getPluginNamespace() const noexcept override { return NAMESPACE; }
  const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &collection_; }
  int32_t getNbOutputs() const noexcept override { return program_.ports.size() - program_.inputs; }

  int32_t getOutputDataTypes(DataType* types, int32_t outputs, const DataType*,
                             int32_t inputs) const noexcept override {
    return guarded(-1, [&] {
      check_counts(inputs, outputs);
      for (int i = 0; i < outputs; ++i) types[i] = TYPES[int(program_.ports[inputs + i].type)];
      return 0;
    });
  }

  int32_t getOutputShapes(const DimsExprs* in, int32_t inputs, const DimsExprs*, int32_t, DimsExprs* out,
                          int32_t outputs, IExprBuilder& builder) noexcept override {
    return guarded(-1, [&] {
      check_counts(inputs, outputs);
      if (in[0].nbDims < 2) throw std::runtime_error("the first input must be (batch, time, width)");
      for (int i = 0; i < outputs; ++i) {
        out[i].nbDims = 0;
        for (const auto& [kind, size] : program_.ports[inputs + i].axes)
          out[i].d[out[i].nbDims++] = kind == Axis::BATCH  ? in[0].d[0]
                                      : kind == Axis::TIME ? in[0].d[1]
                                                           : builder.constant(size);
      }
      return 0;
    });
  }

  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors, int32_t inputs,
                                 int32_t outputs) noexcept override {
    return guarded(false, [&] {
      check_counts(inputs, outputs);
      const DataType wanted = TYPES[int(program_.ports.at(position).type)];
      return tensors[position].desc.format == TensorFormat::kLINEAR && tensors[position].desc.type == wanted;
    });
  }

  int32_t configurePlugin(const DynamicPluginTensorDesc* in, int32_t inputs, const DynamicPluginTensorDesc*,
                          int32_t outputs) noexcept override {
    return guarded(-1, [&] {
      check_counts(inputs, outputs);
      program_.workspace_bytes(in[0].max.d[0], in[0].max.d[1]);  // since getWorkspaceSize has no way to fail
      return 0;
    });
  }

  size_t getWorkspaceSize(const DynamicPluginTensorDesc* in, int32_t, const DynamicPluginTensorDesc*,
                          int32_t) const noexcept override {
    return guarded(size_t(0), [&] { return program_.workspace_bytes(in[0].max.d[0], in[0].max.d[1]); });
  }

  int32_t onShapeChange(const PluginTensorDesc* in, int32_t inputs, const PluginTensorDesc* out,
                        int32_t outputs) noexcept override {
    return guarded(-1, [&] {
      check_counts(inputs, outputs);
      if (live_) program_.check(tensors_of(in, out));
      return 0;
    });
  }

  int32_t enqueue(const PluginTensorDesc* in, const PluginTensorDesc* out, const void* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
    if (!live_) return 0;  // the builder times plugins on arbitrary data, which describes no pool
    return guarded(-1, [&] {
      std::vector<const void*> addresses(inputs, inputs + program_.inputs);
      addresses.insert(addresses.end(), outputs, outputs + getNbOutputs());
      layer_->enqueue(tensors_of(in, out), addresses, workspace, stream);
      return 0;
    });
  }

 private:
  void check_counts(int32_t inputs, int32_t outputs) const {
    if (size_t(inputs) != program_.inputs || outputs != getNbOutputs())
      throw std::runtime_error("the node needs " + std::to_string(program_.inputs) + " inputs and " +
                               std::to_string(getNbOutputs()) + " outputs");
  }

  std::vector<Tensor> tensors_of(const PluginTensorDesc* in, const PluginTensorDesc* out) const {
    std::vector<Tensor> tensors;
    for (size_t i = 0; i < program_.ports.size(); ++i)
      tensors.push_back(tensor_of(i < program_.inputs ? in[i] : out[i - program_.inputs]));
    return tensors;
  }

  const std::shared_ptr<const Layer> layer_;
  const bool live_;  // false in the build phase
  const Program& program_ = layer_->program;
  const PluginField fields_[2] = {
      {"layer", layer_->layer_field.data(), PluginFieldType::kCHAR, int32_t(layer_->layer_field.size())},
      {"code", layer_->code_field.data(), PluginFieldType::kUNKNOWN, int32_t(layer_->code_field.size())}};
  const PluginFieldCollection collection_{2, fields_};
};

// The bytes of a field, or none if it is missing.
std::string field_bytes(const PluginFieldCollection* collection, const char* name) {
  for (int i = 0; collection && collection->fields && i < collection->nbFields; ++i) {
    const PluginField& field = collection->fields[i];
    if (field.name && !std::strcmp(field.name, name) && field.data && field.length > 0 &&
        (field.type == PluginFieldType::kCHAR || field.type == PluginFieldType::kUNKNOWN))
      return {static_cast<const char*>(field.data), size_t(field.length)};
  }
  return {};
}

class Creator final : public IPluginCreatorV3One {
 public:
  const char* getPluginName() const noexcept override { return NAME; }
  const char* getPluginVersion() const noexcept override { return VERSION; }
  const char* getPluginNamespace() const noexcept override { return NAMESPACE; }
  const PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }

  IPluginV3* createPlugin(const char*, const PluginFieldCollection* given,
                          TensorRTPhase phase) noexcept override {
    return guarded<IPluginV3*>(nullptr, [&] {
      auto layer = std::make_shared<const Layer>(field_bytes(given, "layer"), field_bytes(given, "code"));
      return new Plugin(std::move(layer), phase == TensorRTPhase::kRUNTIME);
    });
  }

 private:
  const PluginField field_{"layer", nullptr, PluginFieldType::kCHAR, 0};  // all that a graph's node has
  const PluginFieldCollection collection_{1, &field_};
} creator;

// A host that only calls dlopen, as Triton does, needs the library to register itself. But loadLibrary fails
// on a creator that is registered already, so getCreators, which it calls first, takes the registration back.
class SelfRegistration {
 public:
  SelfRegistration() noexcept {
    guarded(0, [&] {
      for (void* library : tensorrt_libraries(true))
        if (auto* registry = ask<IPluginRegistry>(library, "getPluginRegistry"))
          if (!registry->getCreator(NAME, VERSION, NAMESPACE) &&
              registry->registerCreator(creator, NAMESPACE))
            registries_.push_back(registry);
      return 0;
    });
  }

  void withdraw() noexcept {
    const std::lock_guard lock(mutex_);
    for (IPluginRegistry* registry : registries_)
      if (registry->getCreator(NAME, VERSION, NAMESPACE) == &creator) registry->deregisterCreator(creator);
    registries_.clear();
  }

 private:
  std::mutex mutex_;
  std::vector<IPluginRegistry*> registries_;
} self_registration;

}  // namespace
}  // namespace mamba3

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  static nvinfer1::IPluginCreatorInterface* const creators[] = {&mamba3::creator};
  mamba3::self_registration.withdraw();
  count = 1;
  return creators;
}

// loadLibrary requires this function. The finder is not used, since its layout differs between 10 and 11.
EXPORT void setLoggerFinder(nvinfer1::ILoggerFinder*) {}
