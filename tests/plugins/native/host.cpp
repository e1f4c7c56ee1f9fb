// A C++ host of one plugin node, with no Python in its process. It reads a command a line, and answers each
// with "ok" and any result, or with "error" and the cause. host.py says what the commands do.
#include "host.h"

#include <fstream>
#include <future>
#include <iostream>
#include <map>
#include <sstream>

#include "driver.h"

namespace {

struct Binding {
  std::unique_ptr<Context> context;
  Addresses addresses;
  void* workspace = nullptr;
  CUstream stream = nullptr;
  CUgraphExec graph = nullptr;
};

std::unique_ptr<Engine> engine;
std::map<int, Binding> bindings;
CUcontext primary;

template <class Value>
Value next(std::istream& in) {
  Value value;
  if (!(in >> value)) throw std::runtime_error("the command ends early");
  return value;
}

std::string read_file(const std::string& path) {
  std::ostringstream data;
  data << std::ifstream(path, std::ios::binary).rdbuf();
  return data.str();
}

// A call on this thread that allocates or synchronises would spoil the capture.
void capture(Binding& binding) {
  CUgraph graph;
  std::exception_ptr failure;
  DRIVER(cuStreamBeginCapture, binding.stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  try {
    binding.context->enqueue(binding.addresses, binding.workspace, binding.stream);
  } catch (...) {
    failure = std::current_exception();
  }
  DRIVER(cuStreamEndCapture, binding.stream, &graph);
  if (failure) std::rethrow_exception(failure);
  DRIVER(cuGraphInstantiate, &binding.graph, graph, 0);
}

void run(Binding* binding) {
  DRIVER(cuCtxSetCurrent, primary);
  if (!binding->graph) capture(*binding);
  DRIVER(cuGraphLaunch, binding->graph, binding->stream);
  DRIVER(cuStreamSynchronize, binding->stream);
}

size_t bind(Binding& binding, std::istream& in) {
  if (!binding.context) binding.context = engine->attach();
  if (!binding.stream) DRIVER(cuStreamCreate, &binding.stream, CU_STREAM_NON_BLOCKING);
  Tensors tensors;
  binding.addresses.clear(), binding.graph = nullptr;
  for (uintptr_t address; in >> address;) {
    binding.addresses.push_back(reinterpret_cast<void*>(address));
    tensors.push_back({mamba3::Type(next<int>(in)), std::vector<int64_t>(next<int>(in))});
    for (int64_t& size : tensors.back().shape) size = next<int64_t>(in);
  }
  return binding.context->set_shapes(tensors);
}

unsigned long long obey(const std::string& command, std::istream& in) {
  if (command == "load") {
    const std::string layer = read_file(next<std::string>(in)), code = read_file(next<std::string>(in));
    bindings.clear();
    engine = load_engine(layer, code);
    DRIVER(cuCtxGetCurrent, &primary);  // which the plugin has entered
  } else if (command == "allocate") {
    CUdeviceptr address;
    DRIVER(cuMemAlloc, &address, next<size_t>(in));
    return address;
  } else if (command == "write") {
    const auto address = next<CUdeviceptr>(in);
    const std::string data = read_file(next<std::string>(in));
    DRIVER(cuMemcpyHtoD, address, data.data(), data.size());
    DRIVER(cuStreamSynchronize, nullptr);
  } else if (command == "read") {
    const auto address = next<CUdeviceptr>(in);
    std::string data(next<size_t>(in), 0);
    DRIVER(cuMemcpyDtoH, data.data(), address, data.size());
    std::ofstream(next<std::string>(in), std::ios::binary) << data;
  } else if (command == "bind") {
    return bind(bindings[next<int>(in)], in);
  } else if (command == "workspace") {
    Binding& binding = bindings.at(next<int>(in));
    binding.workspace = reinterpret_cast<void*>(next<uintptr_t>(in));
  } else if (command == "capture") {
    capture(bindings.at(next<int>(in)));
  } else if (command == "run") {
    std::vector<std::future<void>> threads;
    for (int id; in >> id;) threads.push_back(std::async(std::launch::async, run, &bindings.at(id)));
    for (auto& thread : threads) thread.get();
  } else {
    throw std::runtime_error("no command is named " + command);
  }
  return 0;
}

}  // namespace

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream in(line);
    try {
      const auto result = obey(next<std::string>(in), in);
      std::cout << "ok " << result << std::endl;
    } catch (const std::runtime_error& error) {
      std::cout << "error " << error.what() << std::endl;
    }
  }
}
