// Streams a language model on TensorRT, with no Python: feeds a prompt, then prints the likeliest next
// tokens. The engine is from `mamba3 build --state-io`, so each state tensor is an input "x" and an output
// "next_x".
#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

using namespace nvinfer1;

constexpr int DECODE = 0, PREFILL = 1;  // the engine's optimization profiles
constexpr int NEW_TOKENS = 64;

void require(bool ok, const std::string& action) {
  if (!ok) throw std::runtime_error("could not " + action);
}

void require(cudaError_t status) {
  require(status == cudaSuccess, std::string("use the GPU: ") + cudaGetErrorString(status));
}

struct : ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::cerr << message << '\n';
  }
} logger;

// One sequence. The process ends with it, so it leaves its device memory allocated.
class Stream {
 public:
  explicit Stream(ICudaEngine& engine) : engine_(engine) {
    require(cudaStreamCreate(&stream_));
    for (int profile : {DECODE, PREFILL}) {
      contexts_[profile].reset(engine.createExecutionContext());
      require(contexts_[profile] && contexts_[profile]->setOptimizationProfileAsync(profile, stream_),
              "make a context");
    }
    longest_ = engine.getProfileShape("input_ids", PREFILL, OptProfileSelector::kMAX).d[1];
    for (int i = 0; i < engine.getNbIOTensors(); ++i) {
      const std::string name = engine.getIOTensorName(i);
      require(name != "pools", "use this engine: build it with --state-io");
      const Dims shape = name == "input_ids" ? Dims{2, {1, longest_}} : smallest_shape(name);
      size_t bytes = engine.getTensorDataType(name.c_str()) == DataType::kINT64 ? 8 : 4;
      for (int axis = 0; axis < shape.nbDims; ++axis) bytes *= shape.d[axis];
      require(cudaMalloc(&memory_[name], std::max<size_t>(bytes, 1)));
      require(cudaMemsetAsync(memory_[name], 0, bytes, stream_));  // a new stream's state is all zeros
      if (name == "logits") logits_.resize(bytes / 4);
    }
  }

  // Advances the state by these tokens, and gives the last one's logits.
  const std::vector<float>& feed(const std::vector<int64_t>& ids) {
    for (size_t first = 0; first < ids.size(); first += longest_)
      run(&ids[first], std::min<int64_t>(longest_, ids.size() - first));
    return logits_;
  }

 private:
  // With one row, one token and one position.
  Dims smallest_shape(const std::string& name) const {
    Dims shape = engine_.getTensorShape(name.c_str());
    std::replace(shape.d, shape.d + shape.nbDims, -1, 1);
    return shape;
  }

  void run(const int64_t* ids, int32_t length) {
    IExecutionContext& context = *contexts_[length == 1 ? DECODE : PREFILL];
    const int64_t position = length - 1;
    require(cudaMemcpyAsync(memory_["input_ids"], ids, 8 * length, cudaMemcpyHostToDevice, stream_));
    require(cudaMemcpyAsync(memory_["lengths"], &length, 4, cudaMemcpyHostToDevice, stream_));
    require(cudaMemcpyAsync(memory_["positions"], &position, 8, cudaMemcpyHostToDevice, stream_));
    for (const auto& [name, address] : memory_) {
      const Dims shape = name == "input_ids" ? Dims{2, {1, length}} : smallest_shape(name);
      if (engine_.getTensorIOMode(name.c_str()) == TensorIOMode::kINPUT)
        require(context.setInputShape(name.c_str(), shape), "set the shape of " + name);
      require(context.setTensorAddress(name.c_str(), address), "set the address of " + name);
    }
    require(context.enqueueV3(stream_), "run the engine");
    require(cudaMemcpyAsync(logits_.data(), memory_["logits"], 4 * logits_.size(), cudaMemcpyDeviceToHost,
                            stream_));
    require(cudaStreamSynchronize(stream_));
    for (auto& [name, address] : memory_)
      if (name.rfind("state.", 0) == 0) std::swap(address, memory_.at("next_" + name));
  }

  ICudaEngine& engine_;
  std::unique_ptr<IExecutionContext> contexts_[2];
  cudaStream_t stream_;
  int64_t longest_;
  std::map<std::string, void*> memory_;
  std::vector<float> logits_;
};

int main(int count, char** arguments) try {
  require(count > 4, "read the arguments: LIBRARY ENGINE VOCAB_SIZE TOKEN_ID...");
  const int64_t vocab_size = std::stoll(arguments[3]);
  std::vector<int64_t> ids;
  for (int i = 4; i < count; ++i) {
    ids.push_back(std::stoll(arguments[i]));
    require(0 <= ids.back() && ids.back() < vocab_size, "find token " + std::string(arguments[i]));
  }
  require(getPluginRegistry()->loadLibrary(arguments[1]), "load the plugin library");
  std::ifstream file(arguments[2], std::ios::binary);
  const std::string plan(std::istreambuf_iterator<char>(file), {});
  require(!plan.empty(), "read the engine");
  const std::unique_ptr<IRuntime> runtime(createInferRuntime(logger));
  require(bool(runtime), "start TensorRT");
  const std::unique_ptr<ICudaEngine> engine(runtime->deserializeCudaEngine(plan.data(), plan.size()));
  require(bool(engine), "load the engine");

  Stream stream(*engine);
  for (int i = 0; i < NEW_TOKENS; ++i) {
    const std::vector<float>& logits = stream.feed(ids);  // those past the vocabulary are padding
    require(size_t(vocab_size) <= logits.size(), "fit VOCAB_SIZE to the engine's logits");
    ids = {std::max_element(logits.begin(), logits.begin() + vocab_size) - logits.begin()};
    std::cout << ids[0] << (i + 1 < NEW_TOKENS ? ' ' : '\n') << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
