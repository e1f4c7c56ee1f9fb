// One layer, ready to launch: its program, with its kernels loaded by the CUDA driver. Knows no TensorRT.
#pragma once

#include <cuda.h>

#include "program.h"

namespace mamba3 {

// Never changes once it is made, so threads can share one. Methods throw std::runtime_error.
class Layer {
 public:
  // Takes the node's two fields. Loads the kernels into the calling thread's CUDA context or, if it has none,
  // into the primary context of GPU 0, which is the CUDA runtime's default too.
  Layer(std::string layer_field, std::string code_field);

  const std::string layer_field, code_field;
  const Program program;

  // Queues the layer's work. It never loads, allocates device memory or synchronises, so it can be captured.
  void enqueue(const std::vector<Tensor>& tensors, const std::vector<const void*>& addresses, void* workspace,
               CUstream stream) const;

 private:
  std::vector<CUfunction> functions_;  // one for each of the program's kernels
};

}  // namespace mamba3
