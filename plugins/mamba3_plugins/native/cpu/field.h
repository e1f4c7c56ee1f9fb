// Reading a plugin node's `layer` field: JSON as tensorrt/fields.py writes it, in which no key appears twice.
#pragma once
#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>

#include "scan.h"

namespace mamba3::cpu {

constexpr i64 KERNEL_VERSION = 1;
constexpr i64 MAX_SIZE = 1 << 16;  // of each of a layer's sizes, so that no product of three overflows

class Field {
 public:
  explicit Field(std::string text) : text_(std::move(text)) {}

  Layer layer() const {
    if (const i64 version = number<i64>("kernel_version", 0, MAX_SIZE); version != KERNEL_VERSION)
      throw std::invalid_argument("the node has kernel version " + std::to_string(version) +
                                  ", and this library has 1: build it with the release that made the bundle");
    if (word("dtype") != "\"f32\"")
      throw std::invalid_argument(
          "the CPU computes in f32: run the graph that `mamba3 native onnxruntime --bundle` writes");
    const i64 heads = size("heads"), state_size = size("state_size");
    const Layer l = {heads,
                     size("head_dim"),
                     state_size,
                     number<i64>("angles", 0, state_size / 2),
                     size("groups"),
                     size("rank"),
                     choice("is_mimo", "true", "false"),
                     choice("out_norm", "true", "false"),
                     choice("a_activation", "\"softplus\"", "\"heavy_tail\""),
                     float(number<double>("a_floor", 0, 3e38)),
                     float(number<double>("norm_eps", 0, 3e38))};
    if (l.H % l.G) damaged("groups");
    if (l.R > 1 && !l.mimo) damaged("rank");
    return l;
  }

  i64 pool() const { return number<i64>("pool", 0, MAX_SIZE); }

 private:
  [[noreturn]] static void damaged(const std::string& key) {
    throw std::invalid_argument("the field 'layer' has no valid '" + key + "': export again");
  }

  std::string word(const std::string& key) const {
    const size_t name = text_.find('"' + key + "\":");
    const size_t start = name == text_.npos ? name : text_.find_first_not_of(' ', name + key.size() + 3);
    const size_t end = text_.find_first_of(",}", start);
    if (end == text_.npos) damaged(key);
    return text_.substr(start, end - start);
  }

  template <class T>
  T number(const std::string& key, T low, T high) const {
    std::istringstream in(word(key));
    in.imbue(std::locale::classic());  // the host's may have a decimal comma
    T value;
    if (!(in >> value) || !in.eof() || value < low || value > high) damaged(key);
    return value;
  }

  i64 size(const std::string& key) const { return number<i64>(key, 1, MAX_SIZE); }

  bool choice(const std::string& key, const char* yes, const char* no) const {
    const std::string value = word(key);
    if (value != yes && value != no) damaged(key);
    return value == yes;
  }

  std::string text_;
};

}  // namespace mamba3::cpu
