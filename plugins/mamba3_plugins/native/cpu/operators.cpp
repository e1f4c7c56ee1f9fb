// The ONNX Runtime custom operators Mamba3Scan and Mamba3Linear, in the domain `mamba3`.
//
// Every input is checked before any state changes, and no exception leaves the library. A kernel object holds
// nothing that changes, so one session may run on several threads, each with slots of its own.
#include <algorithm>
#include <iterator>
#include <vector>

#include "field.h"
#include "linear.h"
#include "ort_api.h"

namespace mamba3::cpu {
namespace {

constexpr uint32_t API_VERSION = 17;  // the first with KernelContext_ParallelFor
constexpr auto ANY = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED, FLOAT = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
constexpr auto INT32 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, INT64 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;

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
    const Tensor proj(context, 0), params(context, 1), slots(context, 2), lengths(context, 3),
        pools(context, 4);
    require(proj.rank == 3 && proj.shape[2] == layer_.width, "the first input must be in_proj's output");
    require(params.has_shape({layer_.parameters}), "the second input must be the layer's parameters");
    const i64 batch = proj.shape[0], time = proj.shape[1];
    require(slots.has_shape({batch}) && lengths.has_shape({batch}),
            "slots and lengths must have one entry a row");
    require(pools.rank == 2 && pools.shape[0] > pool_ && pools.shape[1] == sizeof(Pool) / sizeof(i64),
            "pools must have a row of 6 numbers for each layer");
    Scan call = {proj.as<float>(),
                 params.as<float>(),
                 slots.as<int32_t>(),
                 lengths.as<int32_t>(),
                 {},
                 nullptr,
                 batch,
                 time};
    std::memcpy(&call.pool, pools.as<Pool>() + pool_, sizeof(Pool));
    check_rows(call);
    call.out = proj.output_like(context, layer_.H * layer_.P);
    scan(layer_, call, threads_of(context));
  }

 private:
  explicit ScanKernel(const Field& field) : layer_(field.layer()), pool_(field.pool()) {}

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
    require(pool.ssm && pool.k && pool.v && (pool.angle || !layer_.K), "pools holds a null address");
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

  const Layer layer_;
  const i64 pool_;
};

// Inputs: x as (..., in), the weight as (out, in) in f32, f16 or bf16, and optionally a bias.
class LinearKernel {
 public:
  static constexpr const char* NAME = "Mamba3Linear";
  static constexpr ONNXTensorElementDataType INPUTS[] = {FLOAT, ANY, FLOAT};
  static constexpr size_t REQUIRED = 2;

  explicit LinearKernel(const OrtKernelInfo*) {}

  void compute(OrtKernelContext* context) const {
    const Tensor x(context, 0), weight(context, 1);
    require(x.rank > 0 && weight.rank == 2 && x.shape[x.rank - 1] == weight.shape[1],
            "the weight must be (out, in), and x (..., in)");
    const i64 columns = weight.shape[0], depth = weight.shape[1];
    size_t inputs;
    check(api->KernelContext_GetInputCount(context, &inputs));
    const float* bias = nullptr;
    if (inputs > 2) {
      const Tensor given(context, 2);
      require(given.has_shape({columns}), "the bias must be (out)");
      bias = given.as<float>();
    }
    i64 rows = 1;
    for (size_t axis = 0; axis + 1 < x.rank; ++axis) rows *= x.shape[axis];
    const auto run = [&](auto element) {
      using T = decltype(element);
      linear<T>({x.as<float>(), weight.as<T>(), bias, x.output_like(context, columns), rows, columns, depth},
                threads_of(context));
    };
    if (weight.type == FLOAT) return run(float());
    if (weight.type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16) return run(F16());
    require(weight.type == ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, "the weight must be f32, f16 or bf16");
    run(BF16());
  }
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

constexpr OrtCustomOp OPERATORS[] = {describe<ScanKernel>(), describe<LinearKernel>()};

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
