// For a row that is cut into segments: what each segment but the first adds to dS on the way to its own
// start, the sum of (2 ^ decay dY)^T Q with `decay` counted from there. One block for each slice.
#include "scan/tensor/tensor_backward.cuh"

struct Args : BackwardArgs {};

struct Shared {
  Values dy;
  Chunk chunk;  // its keys hold q
};

KERNEL(THREADS, RESIDENT_BLOCKS) ENTRY(const Args a) {
  Shared& s = shared<Shared>();
  const Segment segment(a, a.segments - 1, 1);
  const Row row = find_row(a, segment.row, segment.head);
  if (segment.begin >= row.length) return;

  StateMatrix d_ssm = {};
  float theta[ROTATING];
  EACH (i, ROTATING) theta[i] = theta_at(a, segment, row, segment.begin)[32 * i];
  Exponent before = {};
  Stager stager(a, row, segment.head);
  stager.fetch(segment.begin);
  for (int begin = segment.begin; begin < smaller(segment.end, row.length); begin += CHUNK) {
    stager.sum(s.chunk, begin);
    sync_block();
    Saved(a, segment, row, begin).fetch_dy(s.dy);
    const Exponent decay = stager.advance<LATER>(s.chunk, theta);
    stager.stage_keys([&](int i, int first, const Pair(&pairs)[4]) {
      if (i >= PANELS) s.chunk.k[i % PANELS].store_rows(first, pairs);
    });
    await_copies();
    publish_panels();
    stager.fetch(begin + CHUNK);
    Left<64> dy;
    accumulate(d_ssm, 1, dy, s.dy, s.chunk.columns, before, s.chunk.k);
    finish(d_ssm);
    before = before + decay;
  }
  segment.summaries[segment.index].write(d_ssm, before.value());
}
