// The library's core, linked in. It needs none of TensorRT's headers.
#include "host.h"

namespace {

struct Core : Engine, Context {
  std::shared_ptr<const mamba3::Layer> layer;
  Tensors tensors;

  std::unique_ptr<Context> attach() override { return std::make_unique<Core>(*this); }

  size_t set_shapes(const Tensors& given) override {
    layer->program.check(tensors = given);
    return layer->program.workspace_bytes(tensors[0].shape[0], tensors[0].shape[1]);
  }

  void enqueue(const Addresses& addresses, void* workspace, CUstream stream) override {
    layer->enqueue(tensors, addresses, workspace, stream);
  }
};

}  // namespace

std::unique_ptr<Engine> load_engine(const std::string& layer, const std::string& code) {
  auto core = std::make_unique<Core>();
  core->layer = std::make_shared<const mamba3::Layer>(layer, code);
  return core;
}
