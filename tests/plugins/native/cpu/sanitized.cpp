// Runs the kernels on random sizes, in buffers of exactly the right size, and the parser on damaged fields.
// The sanitizers do the checking. argv[1] is a sound field.
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "field.h"
#include "linear.h"

using namespace mamba3::cpu;

int main(int, char** argv) {
  std::mt19937 random(0);
  const auto up_to = [&](i64 most) { return i64(random() % (most + 1)); };
  const Threads threads = {[](const void*, void (*task)(void*, size_t), size_t count, void* data) {
                             for (size_t i = 0; i < count; ++i) task(data, i);
                           },
                           nullptr};
  using Buffer = std::vector<float>;
  for (int round = 0; round < 300; ++round) {
    scan_scratch = Scratch(), linear_scratch = Scratch(), task_scratch = Scratch();
    const i64 groups = 1 + up_to(1), n = 1 + up_to(40), rank = up_to(1) ? 1 : 1 + up_to(18), time = up_to(35);
    const Layer l = {groups * (1 + up_to(2)), 1 + up_to(40),  n,     up_to(n / 2), groups, rank,
                     rank > 1 || up_to(1),    bool(up_to(1)), false, 1e-4f,        1e-5f};
    Buffer proj(2 * time * l.width, 1), params(l.parameters, 1), out(2 * time * l.H * l.P, NAN);
    Buffer angle(2 * l.H * l.K), ssm(2 * l.H * l.P * l.N), k(2 * l.R * l.H * l.N), v(2 * l.H * l.P);
    const std::int32_t slots[] = {0, 1}, lengths[] = {std::int32_t(up_to(time)), std::int32_t(time)};
    const Pool pool = {PLAIN_POOL, 2, angle.data(), ssm.data(), k.data(), v.data()};
    scan(l, {proj.data(), params.data(), slots, lengths, pool, out.data(), 2, time}, threads);

    const i64 rows = up_to(60), columns = 1 + up_to(140), depth = 1 + up_to(round % 10 ? 40 : 1200);
    Buffer x(rows * depth), bias(columns), y(rows * columns, NAN), residual(y.size()), norm(depth);
    const std::vector<BF16> weight(columns * depth);
    rms_norm({x.data(), depth}, {x.data(), depth}, norm.data(), 1, rows, depth, threads);
    Linear layer = {{y.data(), columns},
                    {x.data(), depth},
                    bias.data(),
                    {residual.data(), columns},
                    rows,
                    columns,
                    depth};
    if (rows) linear(layer, weight.data(), threads);

    const int bits = up_to(1) ? 4 : 8, block_bits = 5 + up_to(3);
    const std::vector<BF16> scales(columns * ceil_div(depth, 1 << block_bits));
    const std::vector<std::uint8_t> codes(2 + (scales.size() << block_bits) * bits / 8);
    const Blocks blocks = {codes.data() + 2, scales.data(), widen_scales<BF16>, block_bits};
    Buffer z(y.size(), NAN);
    layer.y.data = z.data(), task_scratch = Scratch();
    if (rows) (bits == 4 ? quantized_linear<4> : quantized_linear<8>)(layer, blocks, threads);
    for (const Buffer& result : {out, y, z})
      for (const float value : result)
        if (!std::isfinite(value)) return std::printf("round %d left an output unwritten\n", round);
  }
  int refused = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string text = argv[1];
    text.replace(up_to(text.size()), up_to(round % 4 ? 2 : 300), up_to(20), "09-.e\",:} "[up_to(10)]);
    try {
      Field(text).layer(), Field(text).pool();
    } catch (const std::invalid_argument&) {
      ++refused;
    }
  }
  std::printf("refused %d\n", refused);
}
