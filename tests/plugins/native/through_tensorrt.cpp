// The built library, at the path in PLUGIN_LIBRARY, called in the order that TensorRT's headers document.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

#include "host.h"

namespace {
using namespace nvinfer1;

#define REQUIRE(condition) \
  if (!(condition)) throw std::runtime_error("failed: " #condition)

constexpr DataType TYPES[] = {DataType::kFLOAT, DataType::kHALF, DataType::kBF16, DataType::kINT32,
                              DataType::kINT64};
using Plugin = std::shared_ptr<IPluginV3>;

IPluginV3OneBuild& builder_of(const Plugin& plugin) {
  return *static_cast<IPluginV3OneBuild*>(plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
}

IPluginV3OneRuntime& runtime_of(const Plugin& plugin) {
  return *static_cast<IPluginV3OneRuntime*>(plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

// Real dimension expressions exist only inside a real build. A plugin only passes them on, so these are
// sizes.
const IDimensionExpr* expression(int64_t size) { return reinterpret_cast<const IDimensionExpr*>(size); }

struct Expressions final : IExprBuilder {
  struct : apiv::VExprBuilder {
    const IDimensionExpr* constant(int64_t size) override { return expression(size); }
    const IDimensionExpr* operation(DimensionOperation, const IDimensionExpr&,
                                    const IDimensionExpr&) override {
      abort();
    }
    const IDimensionExpr* declareSizeTensor(int32_t, const IDimensionExpr&, const IDimensionExpr&) override {
      abort();
    }
  } sizes;
  Expressions() { mImpl = &sizes; }
};

struct Attached : Context {
  Plugin built, plugin;
  std::vector<PluginTensorDesc> descs;
  int inputs = 0, outputs = 0;

  size_t set_shapes(const Tensors& tensors) override {
    descs.clear();
    for (const auto& [type, shape] : tensors) {
      descs.push_back({{int32_t(shape.size()), {}}, TYPES[int(type)], TensorFormat::kLINEAR, 1});
      std::copy(shape.begin(), shape.end(), descs.back().dims.d);
    }
    outputs = builder_of(built).getNbOutputs(), inputs = descs.size() - outputs;
    REQUIRE(runtime_of(plugin).setTactic(0) == 0);
    REQUIRE(runtime_of(plugin).onShapeChange(descs.data(), inputs, &descs[inputs], outputs) == 0);
    return build();
  }

  // What the builder would have asked, for a profile of just these shapes.
  size_t build() {
    IPluginV3OneBuild& asked = builder_of(built);
    std::vector<DataType> types(descs.size());
    std::vector<DimsExprs> shapes(descs.size());
    std::vector<DynamicPluginTensorDesc> ranges;
    for (const PluginTensorDesc& desc : descs) ranges.push_back({desc, desc.dims, desc.dims, desc.dims});
    for (int i = 0; i < inputs; ++i) {
      types[i] = descs[i].type, shapes[i].nbDims = descs[i].dims.nbDims;
      std::transform(descs[i].dims.d, descs[i].dims.d + shapes[i].nbDims, shapes[i].d, expression);
    }
    Expressions expressions;
    REQUIRE(asked.getOutputDataTypes(&types[inputs], outputs, types.data(), inputs) == 0);
    REQUIRE(asked.getOutputShapes(shapes.data(), inputs, nullptr, 0, &shapes[inputs], outputs, expressions) ==
            0);
    for (int i = 0; i < inputs + outputs; ++i) {
      REQUIRE(types[i] == descs[i].type && shapes[i].nbDims == descs[i].dims.nbDims);
      for (int axis = 0; axis < shapes[i].nbDims; ++axis)
        REQUIRE(shapes[i].d[axis] == expression(descs[i].dims.d[axis]));
      REQUIRE(asked.supportsFormatCombination(i, ranges.data(), inputs, outputs));
      for (int fault = 0; fault < 2; ++fault) {
        auto wrong = ranges;
        fault ? void(wrong[i].desc.type = DataType::kINT8) : void(wrong[i].desc.format = TensorFormat::kCHW4);
        REQUIRE(!asked.supportsFormatCombination(i, wrong.data(), inputs, outputs));
      }
    }
    REQUIRE(asked.configurePlugin(ranges.data(), inputs, &ranges[inputs], outputs) == 0);
    // It is timed on addresses that would fault, and on no stream at all.
    const Plugin timed(runtime_of(built).attachToContext(nullptr));
    const std::vector<void*> wild(descs.size(), reinterpret_cast<void*>(8));
    REQUIRE(runtime_of(timed).enqueue(descs.data(), &descs[inputs], wild.data(), wild.data(), wild[0],
                                      cudaStream_t(8)) == 0);
    return asked.getWorkspaceSize(ranges.data(), inputs, &ranges[inputs], outputs);
  }

  void enqueue(const Addresses& addresses, void* workspace, CUstream stream) override {
    const auto written = const_cast<void* const*>(&addresses[inputs]);
    REQUIRE(runtime_of(plugin).enqueue(descs.data(), &descs[inputs], addresses.data(), written, workspace,
                                       stream) == 0);
  }
};

struct Loaded : Engine {
  Plugin built, plugin;

  std::unique_ptr<Context> attach() override {
    auto context = std::make_unique<Attached>();
    context->built = built, context->plugin.reset(runtime_of(plugin).attachToContext(nullptr));
    REQUIRE(context->plugin && context->plugin != plugin);
    return context;
  }
};

}  // namespace

std::unique_ptr<Engine> load_engine(const std::string& layer, const std::string& code) {
  void* library = dlopen(std::getenv("PLUGIN_LIBRARY"), RTLD_NOW);
  if (!library) throw std::runtime_error(dlerror());
  int32_t count = 0;
  const auto get_creators =
      reinterpret_cast<IPluginCreatorInterface* const* (*)(int32_t&)>(dlsym(library, "getCreators"));
  auto& creator = *static_cast<IPluginCreatorV3One*>(get_creators(count)[0]);
  REQUIRE(count == 1);

  const PluginField fields[] = {{"layer", layer.data(), PluginFieldType::kCHAR, int32_t(layer.size())},
                                {"code", code.data(), PluginFieldType::kUNKNOWN, int32_t(code.size())}};
  const PluginFieldCollection given{2, fields};
  const Plugin parsed(creator.createPlugin("node", &given, TensorRTPhase::kBUILD));
  REQUIRE(parsed);
  auto engine = std::make_unique<Loaded>();
  engine->built.reset(parsed->clone());
  const PluginFieldCollection* stored = runtime_of(engine->built).getFieldsToSerialize();
  engine->plugin.reset(creator.createPlugin("node", stored, TensorRTPhase::kRUNTIME));
  REQUIRE(engine->plugin);
  return engine;
}
