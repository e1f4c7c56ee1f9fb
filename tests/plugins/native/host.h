// What host.cpp needs of a plugin. through_core.cpp and through_tensorrt.cpp each provide it.
#pragma once

#include <memory>

#include "layer.h"

using Tensors = std::vector<mamba3::Tensor>;
using Addresses = std::vector<const void*>;

struct Context {
  virtual ~Context() = default;
  virtual size_t set_shapes(const Tensors& tensors) = 0;  // gives the size of the workspace
  virtual void enqueue(const Addresses& addresses, void* workspace, CUstream stream) = 0;
};

struct Engine {
  virtual ~Engine() = default;
  virtual std::unique_ptr<Context> attach() = 0;
};

std::unique_ptr<Engine> load_engine(const std::string& layer, const std::string& code);
