// Streams standard input through a model on ONNX Runtime, and writes its first output to standard output.
//
//   stream FOLDER [FRAMES_A_CALL [THREADS]] < input > output
//
// FOLDER is what `mamba3 native onnxruntime --bundle` wrote. The input is raw float32 frames or, for a
// language model, int64 token ids. The output is raw float32.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <sstream>
#include <string>
#include <vector>

#if __has_include(<onnxruntime_c_api.h>)
#include <onnxruntime_c_api.h>
#else
#include "ort_api.h"  // in FOLDER, for those who have only ONNX Runtime's wheel
#endif

namespace {

const OrtApi* const ort = OrtGetApiBase()->GetApi(17);
constexpr auto FLOAT = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, INT32 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
constexpr auto INT64 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
constexpr int64_t POOL_TAG = 0x314c4f4f50334d;  // "M3POOL1"

[[noreturn]] void fail(const char* message) {
  std::fprintf(stderr, "error: %s\n", message);
  std::exit(1);
}

void check(OrtStatus* status) {
  if (status) fail(ort->GetErrorMessage(status));
}

std::vector<int64_t> numbers(const std::string& text) {
  std::vector<int64_t> found;
  std::istringstream in(text);
  for (int64_t number; in >> number;) found.push_back(number);
  return found;
}

void write_floats(OrtValue* value) {
  OrtTensorTypeAndShapeInfo* info;
  ONNXTensorElementDataType type;
  size_t count;
  void* data;
  check(ort->GetTensorTypeAndShape(value, &info));
  check(ort->GetTensorElementType(info, &type));
  check(ort->GetTensorShapeElementCount(info, &count));
  check(ort->GetTensorMutableData(value, &data));
  ort->ReleaseTensorTypeAndShapeInfo(info);
  if (type != FLOAT) fail("this sample writes only float32 outputs");
  if (std::fwrite(data, sizeof(float), count, stdout) != count || std::fflush(stdout)) fail("cannot write");
}

}  // namespace

int main(int argc, char** argv) {
  const int per_call = argc > 2 ? std::atoi(argv[2]) : 1, threads = argc > 3 ? std::atoi(argv[3]) : 1;
  if (argc < 2 || per_call < 1 || threads < 1) fail("usage: stream FOLDER [FRAMES_A_CALL [THREADS]]");
  const std::string folder = argv[1];

  // 1. Open a session with our operators.
  setenv("ORT_DISABLE_TELEMETRY", "1", 0);  // ONNX Runtime reports its use by default
  OrtEnv* env;
  OrtSessionOptions* options;
  OrtSession* session;
  OrtMemoryInfo* cpu;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "stream", &env));
  check(ort->CreateSessionOptions(&options));
  check(ort->SetIntraOpNumThreads(options, threads));
  check(ort->RegisterCustomOpsLibrary_V2(options, (folder + "/libmamba3_onnxruntime.so").c_str()));
  check(ort->CreateSession(env, (folder + "/model.cpu.onnx").c_str(), options, &session));
  check(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &cpu));

  // 2. Read what the graph says of itself. A program for one model would simply know.
  OrtModelMetadata* metadata;
  OrtAllocator* allocator;
  check(ort->SessionGetModelMetadata(session, &metadata));
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  const auto note = [&](const char* key) {
    char* text;
    check(ort->ModelMetadataLookupCustomMetadataMap(metadata, allocator, key, &text));
    return text ? text : "";
  };
  const char *input_name = note("mamba3.input"), *output_name = note("mamba3.output");
  const std::vector<int64_t> frame = numbers(note("mamba3.frame")), sizes = numbers(note("mamba3.state"));
  const int64_t vocab_size = std::atoll(note("mamba3.vocab_size"));  // 0 unless it is a language model
  size_t frame_bytes = vocab_size ? sizeof(int64_t) : sizeof(float);
  for (const int64_t size : frame) frame_bytes *= size;

  // 3. Make one stream's state, all zeros, and the table that tells each layer where it lies.
  std::vector<std::vector<float>> state;
  std::vector<int64_t> pools;
  for (size_t layer = 0; layer + 5 <= sizes.size(); layer += 5) {
    const int64_t rows = sizes[layer];  // times the number of streams, if there are several
    pools.insert(pools.end(), {POOL_TAG, rows});
    for (int part = 1; part <= 4; ++part)
      pools.push_back(reinterpret_cast<intptr_t>(state.emplace_back(rows * sizes[layer + part]).data()));
  }

  // 4. Each run advances the state in place.
  std::vector<int64_t> input(per_call * frame_bytes / sizeof(int64_t) + 1), positions(per_call);
  std::iota(positions.begin(), positions.end(), 0);
  std::vector<double> times;  // in microseconds, of the first 10,000 calls
  while (const size_t bytes = std::fread(input.data(), 1, per_call * frame_bytes, stdin)) {
    if (bytes % frame_bytes) fail("the input ends inside a frame");
    int32_t slot = 0, length = bytes / frame_bytes;
    if (vocab_size &&
        std::any_of(&input[0], &input[length], [&](int64_t id) { return id < 0 || id >= vocab_size; }))
      fail("a token id is outside the vocabulary");
    const auto start = std::chrono::steady_clock::now();
    std::vector<const char*> names;
    std::vector<OrtValue*> values;
    const auto give = [&](const char* name, void* data, size_t size, const std::vector<int64_t>& shape,
                          auto type) {
      names.push_back(name);
      check(ort->CreateTensorWithDataAsOrtValue(cpu, data, size, shape.data(), shape.size(), type,
                                                &values.emplace_back()));
    };
    std::vector<int64_t> shape = {1, length};
    shape.insert(shape.end(), frame.begin(), frame.end());
    give(input_name, input.data(), bytes, shape, vocab_size ? INT64 : FLOAT);
    give("lengths", &length, sizeof length, {1}, INT32);
    give("slots", &slot, sizeof slot, {1}, INT32);
    give("pools", pools.data(), pools.size() * sizeof(int64_t), {int64_t(pools.size() / 6), 6}, INT64);
    if (vocab_size) give("positions", positions.data(), length * sizeof(int64_t), {1, length}, INT64);
    OrtValue* output = nullptr;
    check(ort->Run(session, nullptr, names.data(), values.data(), names.size(), &output_name, 1, &output));
    for (OrtValue* value : values) ort->ReleaseValue(value);
    const std::chrono::duration<double, std::micro> spent = std::chrono::steady_clock::now() - start;
    if (times.size() < 10000) times.push_back(spent.count());
    write_floats(output);
    ort->ReleaseValue(output);
  }
  if (std::ferror(stdin)) fail("cannot read");
  std::sort(times.begin(), times.end());
  if (!times.empty())
    std::fprintf(stderr, "%.1f microseconds for the median call\n", times[times.size() / 2]);
  ort->ReleaseSession(session);
  ort->ReleaseEnv(env);
}
