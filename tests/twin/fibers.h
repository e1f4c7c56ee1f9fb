// What a kernel built for the host needs from the scheduler in fibers.cpp.
#pragma once

struct TwinSlot {
  unsigned char bytes[32];
};

extern "C" {
extern int twin_thread;
extern unsigned twin_block;
extern unsigned twin_rounds;  // that gates have completed
extern unsigned char twin_shared[];
void twin_sync_block();
void twin_sync_warp();
void twin_wait_at_gate();
const TwinSlot* twin_exchange(const void* value, int size);
}
