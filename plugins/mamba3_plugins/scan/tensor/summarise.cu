// The first pass over a row that is cut into segments: see Segment. One block for each slice.
#include "scan/tensor/tensor_state.cuh"

struct Args : SegmentArgs {};

struct Shared {
  Values v;
  Chunk chunk;
};

KERNEL(THREADS, RESIDENT_BLOCKS) ENTRY(const Args a) {
  Shared& s = shared<Shared>();
  const Segment segment(a, a.segments - 1);
  const Row row = find_row(a, segment.row, segment.head);
  State state = {};
  if (segment.index == 0 && row.length > 0) {
    state.load(a, row, segment.head);
    state.summarise(segment.summaries[0], 0);
  }
  if (segment.end >= row.length) return;

  state = {};
  float whole_decay = 0;
  Stager stager(a, row, segment.head);
  stager.fetch(segment.begin);
  for (int begin = segment.begin; begin < segment.end; begin += CHUNK) {
    stager.sum(s.chunk, begin);
    sync_block();
    const Exponent decay = stager.advance<EARLIER>(s.chunk, state.theta);
    stager.stage_keys([&](int i, int first, const Pair(&pairs)[4]) {
      if (i < PANELS) s.chunk.k[i % PANELS].store_rows(first, pairs);
    });
    stager.stage_values(s.v);
    publish_panels();
    stager.fetch(begin + CHUNK);
    Left<64> values;
    state.absorb(values, s.chunk, s.v, decay);
    finish(state.ssm);
    whole_decay += decay.value();
  }
  state.summarise(segment.summaries[segment.index + 1], whole_decay);
}
