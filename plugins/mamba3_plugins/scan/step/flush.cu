// Adds a ring to its S, for the scans and for a snapshot, which know no ring. One block a (row, head).
#include "scan/step/ring.cuh"

struct Args : PoolArgs {};

KERNEL(THREADS, 1) ENTRY(const Args a) {
  const int own = thread_index();
  const Row row = find_row(a, block_index() / H, block_index() % H);
  if (row.length == 0 || !row.has_ring) return;
  Ring& ring = ring_of(row);
  const int count = ring_count(row);
  const u32 steps = ring.steps;
  const float log_decay = ring.log_decay;
  Pending& pending = shared<Pending>();
  if (count) {
    State state;
    state.fetch(row);
    pending.fetch(row, count, ring.mimo_x(), P_PADDED);
    if (own <= count) pending.weight[LAST + own] = ring.weight[own];
    await_copies();
    sync_block();
    state.arrive(row);
    pending.add_to(state, log_decay, LAST, OLDER + count);
    state.put(row, steps);
  }
  sync_block();
  if (own == 0) ring.steps = (steps / RING + 1) * RING, ring.count = 0, ring.log_decay = ring.weight[0] = 0;
}
