#include "program.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

namespace mamba3 {
namespace {

constexpr int64_t MAGIC = 0x45444f43334d;  // "M3CODE"
constexpr int64_t FORMAT_VERSION = 1;
constexpr int64_t MOST = std::numeric_limits<int64_t>::max(), MOST_32 = std::numeric_limits<int32_t>::max();
constexpr size_t MAX_PORTS = 64, MAX_RANK = 8, SIZE_VARIABLES = 3;  // batch, time and the workspace's address
constexpr const char* TYPE_NAMES[] = {"f32", "f16", "bf16", "int32", "int64"};

[[noreturn]] void damaged(const std::string& what) {
  throw std::runtime_error("the node's fields are damaged (" + what +
                           "): copy the engine afresh or rebuild it");
}

// As zlib computes it.
uint32_t crc32(std::string_view data, uint32_t crc = 0) {
  static const auto table = [] {
    std::array<uint32_t, 256> made{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      made[byte] = byte;
      for (int bit = 0; bit < 8; ++bit) made[byte] = made[byte] >> 1 ^ (made[byte] & 1 ? 0xedb88320 : 0);
    }
    return made;
  }();
  crc = ~crc;
  for (const unsigned char byte : data) crc = crc >> 8 ^ table[(crc ^ byte) & 255];
  return ~crc;
}

// Every read states the range that it accepts, so nothing read can index out of bounds.
struct Reader {
  std::string_view rest;

  std::string_view take(size_t size) {
    if (size > rest.size()) damaged("the code ends early");
    const std::string_view taken = rest.substr(0, size);
    rest.remove_prefix(size);
    return taken;
  }

  int64_t word(int64_t least = -MOST - 1, int64_t most = MOST) {
    int64_t value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    if (value < least || value > most) damaged("a number is out of range");
    return value;
  }

  size_t index(size_t count) { return word(0, int64_t(count) - 1); }
  std::string bytes() { return std::string(take(word(0))); }

  template <class Read>
  void each(Read read) {
    for (int64_t left = word(0); left > 0; --left) read();
  }
};

int64_t need(const std::optional<int64_t>& value, int64_t least = -MOST - 1, int64_t most = MOST) {
  if (!value || *value < least || *value > most) throw std::runtime_error("this call is too large to launch");
  return *value;
}

std::string describe(Type type, const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return TYPE_NAMES[int(type)] + (" (" + text + ")");
}

}  // namespace

Program::Program(std::string_view layer, std::string_view code) {
  Reader in{code};
  if (in.word() != MAGIC) damaged("the code does not start as it should");
  if (const int64_t version = in.word(); version != FORMAT_VERSION)
    throw std::runtime_error("the engine's code has format version " + std::to_string(version) +
                             ", and this library reads " + std::to_string(FORMAT_VERSION) +
                             ": build the library with the release that built the engine");
  if (const int64_t checksum = in.word(); checksum != crc32(in.rest, crc32(layer)))
    damaged("they do not match their checksum");

  arch = in.word(1, MOST_32);
  in.each([&] {
    Port port{in.bytes(), Type(in.word(0, int(Type::I64))), {}};
    in.each([&] { port.axes.push_back({Axis::Kind(in.word(0, Axis::AT_LEAST)), in.word(0)}); });
    if (port.axes.size() > MAX_RANK || ports.size() == MAX_PORTS) damaged("too many tensors or axes");
    ports.push_back(std::move(port));
  });
  inputs = in.word(1, int64_t(ports.size()) - 1);
  if (ports[0].axes.size() < 2) damaged("the first input has no batch and time");

  in.each([&] {
    kernels.push_back({in.bytes(), in.bytes(), unsigned(in.word(1, 1024)), unsigned(in.word(0, MOST_32)),
                       size_t(in.word(1, 512))});
  });
  in.each([&] {
    const auto operation = Operation(in.word(0, ISQRT));
    const size_t known = operation == VARIABLE ? SIZE_VARIABLES + ports.size() : expressions_.size();
    const int64_t left = operation == CONSTANT ? in.word() : int64_t(in.index(known));
    expressions_.push_back({operation, left, operation <= VARIABLE ? in.word() : int64_t(in.index(known))});
  });
  const auto expression = [&] { return in.index(expressions_.size()); };
  in.each([&] {
    Case read;
    in.each([&] { read.conditions.push_back({expression(), in.word(0, 1) == 1}); });
    in.each([&] {
      Call call{in.index(kernels.size()), expression(), in.word(0, 1) == 1, {}};
      while (call.arguments.size() < kernels[call.kernel].arguments) call.arguments.push_back(expression());
      read.calls.push_back(std::move(call));
    });
    read.workspace_bytes = expression();
    cases_.push_back(std::move(read));
  });
  if (!in.rest.empty()) damaged("the code goes on past its end");
}

void Program::check(const std::vector<Tensor>& tensors) const {
  if (tensors.size() != ports.size() || tensors[0].shape.size() < 2)
    throw std::runtime_error("the node needs " + std::to_string(ports.size()) +
                             " inputs and outputs, of which the first is (batch, time, width)");
  for (size_t i = 0; i < ports.size(); ++i) {
    const Tensor& given = tensors[i];
    std::vector<int64_t> wanted;
    for (const Axis& axis : ports[i].axes) {
      const int64_t size = wanted.size() < given.shape.size() ? given.shape[wanted.size()] : 0;
      const int64_t by_kind[] = {axis.size, tensors[0].shape[0], tensors[0].shape[1],
                                 std::max(axis.size, size)};
      wanted.push_back(by_kind[axis.kind]);
    }
    if (given.type != ports[i].type || given.shape != wanted)
      throw std::runtime_error(ports[i].name + " must be " + describe(ports[i].type, wanted) + ", not " +
                               describe(given.type, given.shape));
  }
}

size_t Program::workspace_bytes(int64_t batch, int64_t time) const {
  std::vector<int64_t> variables{batch, time};
  variables.resize(SIZE_VARIABLES + ports.size());
  const std::vector<Value> values = evaluate(variables);
  return need(values[choose(values, batch, time).workspace_bytes], 0);
}

std::vector<Launch> Program::launches(int64_t batch, int64_t time, const void* workspace,
                                      const std::vector<const void*>& addresses) const {
  std::vector<int64_t> variables{batch, time, reinterpret_cast<int64_t>(workspace)};
  for (size_t i = 0; i < ports.size(); ++i) variables.push_back(reinterpret_cast<int64_t>(addresses.at(i)));
  const std::vector<Value> values = evaluate(variables);
  std::vector<Launch> result;
  for (const Call& call : choose(values, batch, time).calls) {
    result.push_back({call.kernel, unsigned(need(values[call.blocks], 1, MOST_32)), call.overlap, {}});
    result.back().arguments.reserve(call.arguments.size());
    for (const size_t argument : call.arguments) result.back().arguments.push_back(need(values[argument]));
  }
  return result;
}

// With Python's meanings: division rounds down.
Program::Value Program::apply(Operation operation, int64_t left, int64_t right) {
  int64_t result;
  switch (operation) {
    case ADD:
      return __builtin_add_overflow(left, right, &result) ? Value() : result;
    case SUBTRACT:
      return __builtin_sub_overflow(left, right, &result) ? Value() : result;
    case MULTIPLY:
      return __builtin_mul_overflow(left, right, &result) ? Value() : result;
    case DIVIDE:
      if (right == 0 || left < -MOST) return {};
      return left / right - (left % right != 0 && (left < 0) != (right < 0));
    case LESS:
      return left < right;
    case EQUAL:
      return left == right;
    default:  // a double's root is exact in this range
      return left < 0 || left >= int64_t(1) << 52 ? Value() : int64_t(std::sqrt(double(left)));
  }
}

std::vector<Program::Value> Program::evaluate(const std::vector<int64_t>& variables) const {
  std::vector<Value> values;
  values.reserve(expressions_.size());
  for (const auto& [operation, left, right] : expressions_) {
    if (operation <= VARIABLE)
      values.push_back(operation == CONSTANT ? left : variables[left]);
    else
      values.push_back(values[left] && values[right] ? apply(operation, *values[left], *values[right])
                                                     : Value());
  }
  return values;
}

const Program::Case& Program::choose(const std::vector<Value>& values, int64_t batch, int64_t time) const {
  const auto is_met = [&](const Condition& x) { return values[x.expression] == int64_t(x.holds); };
  for (const Case& one : cases_)
    if (std::all_of(one.conditions.begin(), one.conditions.end(), is_met)) return one;
  throw std::runtime_error("the kernels can't take a batch of " + std::to_string(batch) +
                           " and a length of " + std::to_string(time));
}

}  // namespace mamba3
