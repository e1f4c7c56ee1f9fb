// The first pass over a row that is cut into segments: see Segment.
#include "scan/tensor/tensor_state.cuh"

struct Args : SegmentArgs {};

KERNEL(THREADS, 2) ENTRY(const Args a) {
  Chunk& chunk = shared<Chunk>();
  const Segment segment(a, a.segments - 1);
  const Row row = find_row(a, segment.row, segment.head);
  State state;
  if (segment.index == 0 && row.length > 0) {
    state.load(a, row, segment.head);
    state.summarise(segment.summaries[0], 0);
  }
  if (segment.end >= row.length) return;

  state = {};
  float whole_decay = 0;
  Stager stager(a, row, segment.head);
  stager.fetch_own(segment.begin);
  stager.fetch_common(segment.begin);
  for (int begin = segment.begin; begin < segment.end; begin += CHUNK) {
    stager.sum(chunk, begin);
    sync_block();
    const float decay = stager.stage<false>(chunk, state.theta);
    publish_panels();
    stager.fetch_own(begin + CHUNK);
    stager.fetch_common(begin + CHUNK);
    Left values;
    state.absorb(values, chunk, decay);
    finish(state.ssm);
    whole_decay += decay;
  }
  state.summarise(segment.summaries[segment.index + 1], whole_decay);
}
