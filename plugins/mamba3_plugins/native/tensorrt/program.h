// A layer's launch program, read from the `code` field of its node. tensorrt/program.py writes that field
// and describes its format.
//
// The program says which kernels to launch, on what grids and with what arguments, for any batch and length.
// So this library repeats none of those choices, and runs the kernels of whichever release built the engine.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace mamba3 {

enum class Type { F32, F16, BF16, I32, I64 };

struct Axis {
  enum Kind { FIXED, BATCH, TIME, AT_LEAST } kind;
  int64_t size;  // for FIXED and AT_LEAST
};

// An input or an output of the node.
struct Port {
  std::string name;
  Type type;
  std::vector<Axis> axes;
};

struct Tensor {
  Type type;
  std::vector<int64_t> shape;
};

struct Kernel {
  std::string entry, machine_code;
  unsigned threads, shared_bytes;
  size_t arguments;  // the fields of its `struct Args`, of eight bytes each
};

struct Launch {
  size_t kernel;
  unsigned blocks;
  bool overlap;  // may start before the previous launch ends
  std::vector<int64_t> arguments;
};

// Never changes once it is read, so threads can share one. Methods throw std::runtime_error.
class Program {
 public:
  // `layer` is the node's other field, which the checksum covers too.
  Program(std::string_view layer, std::string_view code);

  int arch;                 // the compute capability that the kernels are for: 90 for 9.0
  size_t inputs;            // how many of the ports are inputs
  std::vector<Port> ports;  // the inputs, and then the outputs. The first is (batch, time, ...)
  std::vector<Kernel> kernels;

  // The kernels trust their tensors' sizes, and a graph may have been edited.
  void check(const std::vector<Tensor>& tensors) const;
  // Enough for this size and every smaller one.
  size_t workspace_bytes(int64_t batch, int64_t time) const;
  std::vector<Launch> launches(int64_t batch, int64_t time, const void* workspace,
                               const std::vector<const void*>& addresses) const;

 private:
  enum Operation { CONSTANT, VARIABLE, ADD, SUBTRACT, MULTIPLY, DIVIDE, LESS, EQUAL, ISQRT };
  // Empty after an overflow or a division by zero, which is an error only if the chosen case needs the value.
  using Value = std::optional<int64_t>;

  struct Expression {
    Operation operation;
    int64_t left, right;  // earlier expressions; but `left` is a constant's value or a variable's index
  };
  // The fields that follow name expressions by their index.
  struct Call {
    size_t kernel, blocks;
    bool overlap;
    std::vector<size_t> arguments;
  };
  struct Condition {
    size_t expression;
    bool holds;
  };
  struct Case {
    std::vector<Condition> conditions;
    std::vector<Call> calls;
    size_t workspace_bytes;
  };

  static Value apply(Operation operation, int64_t left, int64_t right);
  std::vector<Value> evaluate(const std::vector<int64_t>& variables) const;
  const Case& choose(const std::vector<Value>& values, int64_t batch, int64_t time) const;

  std::vector<Expression> expressions_;
  std::vector<Case> cases_;
};

}  // namespace mamba3
