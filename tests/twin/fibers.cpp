// Runs a grid on one host thread. Each warp runs as far ahead of the others as barriers allow, and the order
// of warps and lanes alternates from block to block, so a missing barrier gives a wrong result.
#include "fibers.h"

#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

namespace {
constexpr int MAX_THREADS = 1024, STACK_BYTES = 1 << 17, MAX_SHARED_BYTES = 227 * 1024, GUARD_BYTES = 1024;
enum Status { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, AT_GATE, DONE };

struct Fiber {
  jmp_buf place;
  Status status;
  int exchanges;
} fibers[MAX_THREADS];
alignas(64) char stacks[MAX_THREADS][STACK_BYTES + 320];  // staggered, so that they don't share cache sets
TwinSlot slots[2][MAX_THREADS];
jmp_buf scheduler;
int started;
void (*body)(const void*);
const void* arguments;

void pause(Status status) {
  fibers[twin_thread].status = status;
  if (!_setjmp(fibers[twin_thread].place)) _longjmp(scheduler, 1);
}

void work() {
  for (;;) {
    pause(DONE);
    body(arguments);
  }
}

void resume(int thread) {
  twin_thread = thread;
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].place, 1);
}

void start(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
  makecontext(&context, work, 0);
  twin_thread = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Runs a warp until it ends or reaches a block barrier or gate. False if its lanes disagree about a barrier.
bool run_warp(int warp, int flip) {
  for (;;) {
    int waiting = 0;
    for (int i = 0; i < 32; ++i) {
      const int thread = warp * 32 + (flip ? 31 - i : i);
      if (fibers[thread].status != DONE) resume(thread);
      waiting += fibers[thread].status == AT_WARP_BARRIER;
    }
    if (waiting < 32) return waiting == 0;
  }
}
}  // namespace

extern "C" {
int twin_thread;
unsigned twin_block, twin_rounds;
alignas(1024) unsigned char twin_shared[MAX_SHARED_BYTES + GUARD_BYTES];

void twin_sync_block() { pause(AT_BLOCK_BARRIER); }
void twin_sync_warp() { pause(AT_WARP_BARRIER); }
void twin_wait_at_gate() { pause(AT_GATE); }

const TwinSlot* twin_exchange(const void* value, int size) {
  TwinSlot* all = slots[fibers[twin_thread].exchanges++ & 1];
  memcpy(all + twin_thread, value, size);
  twin_sync_warp();
  return all + twin_thread / 32 * 32;
}

// Returns what went wrong, or null.
const char* twin_run(void (*kernel)(const void*), const void* args, unsigned blocks, int threads,
                     int shared_bytes) {
  body = kernel, arguments = args;
  while (started < threads) start(started++);
  for (unsigned i = 0; i < blocks; ++i) {
    twin_block = blocks - 1 - i;  // backwards: no block may count on an earlier one having run
    memset(twin_shared, 0xff, shared_bytes + GUARD_BYTES);  // NaN in every format
    for (int t = 0; t < threads; ++t) fibers[t].status = READY, fibers[t].exchanges = 0;
    for (int waiting = threads, gated = 0; waiting || gated;) {
      const unsigned rounds = twin_rounds;
      bool agreed = true;
      for (int w = 0; w < threads / 32; ++w) agreed &= run_warp(i & 1 ? threads / 32 - 1 - w : w, i & 1);
      waiting = gated = 0;
      for (int t = 0; t < threads; ++t)
        waiting += fibers[t].status == AT_BLOCK_BARRIER, gated += fibers[t].status == AT_GATE;
      if (!agreed || (waiting && waiting < threads) || (gated && rounds == twin_rounds)) {
        started = 0;
        return "only some threads reached a barrier";
      }
    }
    for (int at = 0; at < GUARD_BYTES; ++at)
      if (twin_shared[shared_bytes + at] != 0xff) return "a write past the end of shared memory";
  }
  return nullptr;
}
}
