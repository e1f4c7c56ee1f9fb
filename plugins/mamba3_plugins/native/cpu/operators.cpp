// The ONNX Runtime custom operators Mamba3Scan, Mamba3Linear and Mamba3Mixer, in the domain `mamba3`.
//
// Every input is checked before any state changes, and no exception leaves the library. A kernel object holds
// nothing that changes, so one session may run on several threads, each with slots of its own.
#include <algorithm>
#include <iterator>
#include <optional>
#include <vector>

#include "field.h"
#include "linear.h"
#include "ort_api.h"

namespace mamba3::cpu {
namespace {

constexpr uint32_t API_VERSION = 17;  // the first with KernelContext_ParallelFor
constexpr auto ANY = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED, FLOAT = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
constexpr auto INT32 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, INT64 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
constexpr auto FLOAT16 = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16,
               BFLOAT16 = ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16;
constexpr auto UINT8 = ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8;

const OrtApi* api;

void check(OrtStatus* status) {
  if (!status) return;
  const std::unique_ptr<OrtStatus, void (*)(OrtStatus*)> owner(status, api->ReleaseStatus);
  throw std::runtime_error(api->GetErrorMessage(status));
}

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class Work>
OrtStatus* guarded(const Work& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return api->CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return api->CreateStatus(ORT_FAIL, error.what());
  }
}

struct Tensor {
  static constexpr size_t MAX_RANK = 32;

  Tensor(const OrtKernelContext* context, size_t index) {
    const OrtValue* value;
    check(api->KernelContext_GetInput(context, index, &value));
    require(value, "an input is missing");
    OrtTensorTypeAndShapeInfo* info;
    check(api->GetTensorTypeAndShape(value, &info));
    const std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)> owner(
        info, api->ReleaseTensorTypeAndShapeInfo);
    check(api->GetTensorElementType(info, &type));
    check(api->GetDimensionsCount(info, &rank));
    require(rank <= MAX_RANK, "an input has more than 32 axes");
    check(api->GetDimensions(info, shape, rank));
    check(api->GetTensorMutableData(const_cast<OrtValue*>(value), &data));
  }

  bool has_shape(std::initializer_list<i64> wanted) const {
    return std::equal(shape, shape + rank, wanted.begin(), wanted.end());
  }

  template <class T>
  const T* as() const {
    return static_cast<const T*>(data);
  }

  bool holds_floats() const { return type == FLOAT || type == FLOAT16 || type == BFLOAT16; }

  // Calls work(data), with a pointer to the type of floats that the tensor holds.
  template <class Work>
  void with_floats(const Work& work) const {
    type == FLOAT ? work(as<float>()) : type == FLOAT16 ? work(as<F16>()) : work(as<BF16>());
  }

  // The node's output, which has this tensor's shape but for the last axis.
  float* output_like(OrtKernelContext* context, i64 width) const {
    int64_t sizes[MAX_RANK];
    std::copy_n(shape, rank, sizes)[-1] = width;
    OrtValue* value;
    check(api->KernelContext_GetOutput(context, 0, sizes, rank, &value));
    void* out;
    check(api->GetTensorMutableData(value, &out));
    return static_cast<float*>(out);
  }

  ONNXTensorElementDataType type;
  size_t rank;
  int64_t shape[MAX_RANK];
  void* data;
};

Threads threads_of(const OrtKernelContext* context) {
  return {[](const void* host, void (*task)(void*, size_t), size_t count, void* data) {
            check(api->KernelContext_ParallelFor(static_cast<const OrtKernelContext*>(host), task, count, 0,
                                                 data));
          },
          context};
}

// Inputs: in_proj's output, the small parameters, slots, lengths and pools, as for the TensorRT plugin.
class ScanKernel {
 public:
  static constexpr const char* NAME = "Mamba3Scan";
  static constexpr ONNXTensorElementDataType INPUTS[] = {FLOAT, FLOAT, INT32, INT32, INT64};
  static constexpr size_t REQUIRED = 5;

  explicit ScanKernel(const OrtKernelInfo* info) : ScanKernel(read_field(info)) {}

  void compute(OrtKernelContext* context) const {
    const Tensor proj(context, 0);
    require(proj.rank == 3 && proj.shape[2] == layer.width, "the first input must be in_proj's output");
    Scan call = read_call(context, proj.shape[0], proj.shape[1]);
    call.proj = proj.as<float>(), call.out = proj.output_like(context, layer.H * layer.P);
    scan(layer, call, threads_of(context));
  }

  // Inputs 1 to 4, checked.
  Scan read_call(const OrtKernelContext* context, i64 batch, i64 time) const {
    const Tensor params(context, 1), slots(context, 2), lengths(context, 3), pools(context, 4);
    require(params.has_shape({layer.parameters}), "the second input must be the layer's parameters");
    require(slots.has_shape({batch}) && lengths.has_shape({batch}),
            "slots and lengths must have one entry a row");
    require(pools.rank == 2 && pools.shape[0] > pool_ && pools.shape[1] == sizeof(Pool) / sizeof(i64),
            "pools must have a row of 6 numbers for each layer");
    Scan call = {nullptr, params.as<float>(), slots.as<int32_t>(), lengths.as<int32_t>(), {}, nullptr, batch,
                 time};
    std::memcpy(&call.pool, pools.as<Pool>() + pool_, sizeof(Pool));
    check_rows(call);
    return call;
  }

  const Layer layer;

 private:
  explicit ScanKernel(const Field& field) : layer(field.layer()), pool_(field.pool()) {}

  static Field read_field(const OrtKernelInfo* info) {
    size_t size = 0;
    check(api->KernelInfoGetAttribute_string(info, "layer", nullptr, &size));
    std::string text(size, '\0');
    check(api->KernelInfoGetAttribute_string(info, "layer", text.data(), &size));
    return Field(text);
  }

  void check_rows(const Scan& call) const {
    const Pool& pool = call.pool;
    require(pool.tag == PLAIN_POOL, "a row of pools must start with the tag M3POOL1");
    require(pool.ssm && pool.k && pool.v && (pool.angle || !layer.K), "pools holds a null address");
    std::vector<int32_t> used;
    for (i64 row = 0; row < call.batch; ++row) {
      require(call.lengths[row] >= 0 && call.lengths[row] <= call.time, "a length is outside 0 to time");
      if (call.lengths[row] == 0) continue;
      require(call.slots[row] >= 0 && call.slots[row] < pool.capacity, "a slot is outside the pool");
      used.push_back(call.slots[row]);
    }
    std::sort(used.begin(), used.end());
    require(std::adjacent_find(used.begin(), used.end()) == used.end(), "two rows have the same slot");
  }

  const i64 pool_;
};

std::optional<Tensor> optional_input(const OrtKernelContext* context, size_t index) {
  size_t inputs;
  const OrtValue* value = nullptr;
  check(api->KernelContext_GetInputCount(context, &inputs));
  if (index < inputs) check(api->KernelContext_GetInput(context, index, &value));
  if (!value) return std::nullopt;
  return Tensor(context, index);
}

// An optional input of this many floats, or null.
const float* optional_floats(const OrtKernelContext* context, size_t index, i64 count) {
  const std::optional<Tensor> given = optional_input(context, index);
  require(!given || given->has_shape({count}), "a bias or a norm's weight has the wrong size");
  return given ? given->as<float>() : nullptr;
}

// The bits of a quantised weight's codes, or 0 if the node lacks this attribute.
i64 read_bits(const OrtKernelInfo* info, const char* name) {
  int64_t bits = 0;
  if (OrtStatus* missing = api->KernelInfoGetAttribute_int64(info, name, &bits)) api->ReleaseStatus(missing);
  return bits;
}

// A linear layer. Its weight is (out, in) in f32, f16 or bf16. Or it is quantised: uint8 codes of (rows,
// blocks, bytes of a block) with scales of (rows, blocks), and then perhaps a tail of more rows in floats.
class Projection {
 public:
  struct Inputs {
    size_t weight, bias, scales, tail;
  };

  Projection(const OrtKernelContext* context, Inputs inputs, i64 bits, i64 depth)
      : depth_(depth), bits_(bits) {
    const Tensor weight(context, inputs.weight);
    if (const std::optional<Tensor> scales = optional_input(context, inputs.scales)) {
      read_blocks(weight, *scales);
      floats_ = optional_input(context, inputs.tail);
    } else {
      floats_ = weight;
    }
    if (floats_) {
      require(floats_->rank == 2 && floats_->shape[1] == depth,
              "a weight must be (out, in), and its x (..., in)");
      require(floats_->holds_floats(), "a weight must be f32, f16 or bf16, or have scales");
    }
    bias_ = optional_floats(context, inputs.bias, columns());
  }

  i64 columns() const { return quantized_ + (floats_ ? floats_->shape[0] : 0); }

  void apply(float* y, const float* x, i64 rows, const Threads& threads,
             const float* residual = nullptr) const {
    const auto part = [&](i64 first, i64 end) -> Linear {
      const auto from = [&](const float* all) { return all ? all + first : nullptr; };
      return {{y + first, columns()},
              {x, depth_},
              from(bias_),
              {from(residual), columns()},
              rows,
              end - first,
              depth_};
    };
    if (rows == 0) return;
    if (quantized_)
      (bits_ == 4 ? quantized_linear<4> : quantized_linear<8>)(part(0, quantized_), blocks_, threads);
    if (floats_)
      floats_->with_floats([&](auto* weight) { linear(part(quantized_, columns()), weight, threads); });
  }

 private:
  void read_blocks(const Tensor& codes, const Tensor& scales) {
    require(bits_ == 4 || bits_ == 8, "a weight with scales needs its bits, 4 or 8, as an attribute");
    require(codes.type == UINT8 && codes.rank == 3,
            "codes must be uint8, and (rows, blocks, bytes of a block)");
    const i64 block = least(codes.shape[2], 1 << 30) * 8 / bits_;
    require(block >= LEAST_BLOCK && block < 1 << 30 && !(block & (block - 1)),
            "a block's size must be a power of two from 32");
    require(codes.shape[1] == ceil_div(depth_, block), "a row's blocks must just cover x's last axis");
    require(scales.holds_floats() && scales.has_shape({codes.shape[0], codes.shape[1]}),
            "scales must be f32, f16 or bf16, and (rows, blocks)");
    quantized_ = codes.shape[0];
    blocks_ = {codes.as<std::uint8_t>(), scales.data, nullptr, __builtin_ctzll(block)};
    scales.with_floats([&](auto* first) { blocks_.widen = widen_scales<std::decay_t<decltype(*first)>>; });
  }

  const i64 depth_, bits_;
  i64 quantized_ = 0;  // the rows in `blocks_`
  Blocks blocks_ = {};
  std::optional<Tensor> floats_;
  const float* bias_;
};

// Inputs: x as (..., in), the weight, and optionally a bias, the weight's scales and its tail.
class LinearKernel {
 public:
  static constexpr const char* NAME = "Mamba3Linear";
  static constexpr ONNXTensorElementDataType INPUTS[] = {FLOAT, ANY, FLOAT, ANY, ANY};
  static constexpr size_t REQUIRED = 2;

  explicit LinearKernel(const OrtKernelInfo* info) : bits_(read_bits(info, "bits")) {}

  void compute(OrtKernelContext* context) const {
    const Tensor x(context, 0);
    require(x.rank > 0, "x must have an axis");
    const Projection projection(context, {1, 2, 3, 4}, bits_, x.shape[x.rank - 1]);
    i64 rows = 1;
    for (size_t axis = 0; axis + 1 < x.rank; ++axis) rows *= x.shape[axis];
    projection.apply(x.output_like(context, projection.columns()), x.as<float>(), rows, threads_of(context));
  }

 private:
  const i64 bits_;
};

// out_proj(scan(in_proj(x))), optionally with an RMS norm before it and x added after it.
// Inputs: x, the scan's other four, the two weights, and optionally the norm's weight, the two biases, and
// the scales and the tail of in_proj and then of out_proj.
class MixerKernel {
 public:
  static constexpr const char* NAME = "Mamba3Mixer";
  static constexpr ONNXTensorElementDataType INPUTS[] = {FLOAT, FLOAT, INT32, INT32, INT64, ANY, ANY,
                                                         FLOAT, FLOAT, FLOAT, ANY,   ANY,   ANY, ANY};
  static constexpr size_t REQUIRED = 7;

  explicit MixerKernel(const OrtKernelInfo* info)
      : scan_(info), in_bits_(read_bits(info, "in_bits")), out_bits_(read_bits(info, "out_bits")) {
    check(api->KernelInfoGetAttribute_float(info, "epsilon", &epsilon_));
    check(api->KernelInfoGetAttribute_int64(info, "residual", &residual_));
  }

  void compute(OrtKernelContext* context) const {
    const Layer& layer = scan_.layer;
    const Tensor x(context, 0);
    require(x.rank == 3, "x must be (batch, time, features)");
    const i64 rows = x.shape[0] * x.shape[1], features = x.shape[2], inner = layer.H * layer.P;
    const Projection in(context, {5, 8, 10, 11}, in_bits_, features),
        out(context, {6, 9, 12, 13}, out_bits_, inner);
    require(in.columns() == layer.width && (!residual_ || out.columns() == features),
            "the weights do not fit the layer");
    const float* norm = optional_floats(context, 7, features);
    Scan call = scan_.read_call(context, x.shape[0], x.shape[1]);
    float* y = x.output_like(context, out.columns());
    if (rows == 0) return;

    const Threads threads = threads_of(context);
    float* proj = mixer_scratch.reserve(padded(rows * layer.width) + rows * most(features, inner));
    call.proj = proj, call.out = proj + padded(rows * layer.width);  // which first holds the norm's result
    if (norm)
      rms_norm({call.out, features}, {x.as<float>(), features}, norm, epsilon_, rows, features, threads);
    in.apply(proj, norm ? call.out : x.as<float>(), rows, threads);
    scan(layer, call, threads);
    out.apply(y, call.out, rows, threads, residual_ ? x.as<float>() : nullptr);
  }

 private:
  const ScanKernel scan_;
  const i64 in_bits_, out_bits_;
  float epsilon_;
  int64_t residual_;
};

template <class Kernel>
constexpr OrtCustomOp describe() {
  OrtCustomOp op = {};
  op.version = API_VERSION;
  op.GetName = [](const OrtCustomOp*) { return Kernel::NAME; };
  op.GetExecutionProviderType = [](const OrtCustomOp*) { return "CPUExecutionProvider"; };
  op.GetInputTypeCount = [](const OrtCustomOp*) { return std::size(Kernel::INPUTS); };
  op.GetInputType = [](const OrtCustomOp*, size_t index) { return Kernel::INPUTS[index]; };
  op.GetInputCharacteristic = [](const OrtCustomOp*, size_t index) {
    return index < Kernel::REQUIRED ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
  };
  op.GetInputMemoryType = [](const OrtCustomOp*, size_t) { return OrtMemTypeDefault; };
  op.GetOutputTypeCount = [](const OrtCustomOp*) { return size_t(1); };
  op.GetOutputType = [](const OrtCustomOp*, size_t) { return FLOAT; };
  op.GetOutputCharacteristic = [](const OrtCustomOp*, size_t) { return INPUT_OUTPUT_REQUIRED; };
  op.GetStartVersion = op.GetEndVersion = [](const OrtCustomOp*) { return 1; };
  op.CreateKernelV2 = [](const OrtCustomOp*, const OrtApi*, const OrtKernelInfo* info, void** kernel) {
    return guarded([&] { *kernel = new Kernel(info); });
  };
  op.KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
    return guarded([&] { static_cast<const Kernel*>(kernel)->compute(context); });
  };
  op.KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  return op;
}

constexpr OrtCustomOp OPERATORS[] = {describe<ScanKernel>(), describe<LinearKernel>(),
                                     describe<MixerKernel>()};

// Sessions point to the domain, so there is one, for as long as the process lives.
__attribute__((noinline)) OrtStatus* add_domain(OrtSessionOptions* options, const OrtApi* found) {
  [[maybe_unused]] static const bool once = (api = found);
  return guarded([&] {
    static OrtCustomOpDomain* const domain = [] {
      OrtCustomOpDomain* made;
      check(api->CreateCustomOpDomain("mamba3", &made));
      for (const OrtCustomOp& op : OPERATORS) check(api->CustomOpDomain_Add(made, &op));
      return made;
    }();
    check(api->AddCustomOpDomain(options, domain));
  });
}

}  // namespace
}  // namespace mamba3::cpu

// What ONNX Runtime calls when the library is registered. It must run on any processor, to refuse a wrong
// one.
extern "C" __attribute__((visibility("default")))
#if defined(__AVX2__)
__attribute__((target("no-avx")))
#endif
OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  const OrtApi* api = base->GetApi(mamba3::cpu::API_VERSION);
  if (!api)
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "the mamba3 operators need ONNX Runtime 1.17 or later");
#if defined(__x86_64__)
  if ((mamba3::cpu::LANES == 16 && !__builtin_cpu_supports("avx512f")) ||
      (mamba3::cpu::LANES >= 8 && !(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))))
    return api->CreateStatus(ORT_FAIL,
                             "this library was built for vector instructions that this processor lacks: "
                             "run `mamba3 native onnxruntime` here, or give it --instructions");
#endif
  return mamba3::cpu::add_domain(options, api);
}
