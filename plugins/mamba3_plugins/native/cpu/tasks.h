// Sharing work among the host's threads. How work is cut never depends on how many there are, and no two
// tasks add to one number, so every number of threads gives the same bits.
#pragma once
#include <atomic>
#include <cstddef>
#include <memory>
#include <new>

#include "vector.h"

namespace mamba3::cpu {

// The host's thread pool: `run` calls task(data, i) for each i below count, and waits for them all.
struct Threads {
  void (*run)(const void* host, void (*task)(void*, std::size_t), std::size_t count, void* data);
  const void* host;
};

// In multiply-adds. Less than this takes about as long as handing it to another thread.
constexpr i64 TASK_COST = 1 << 16;

// Calls work(begin, end) on ranges that cover `count` items, each of which takes about `cost` multiply-adds.
template <class Work>
void share(const Threads& threads, i64 count, i64 cost, const Work& work) {
  struct Job {
    const Work& work;
    i64 count, size;
    std::atomic<bool> out_of_memory;
  };
  const bool alone = count * cost < 4 * TASK_COST;
  Job job{work, count, alone ? count : ceil_div(TASK_COST, cost), false};
  const auto task = [](void* data, std::size_t index) {
    Job& job = *static_cast<Job*>(data);
    [[maybe_unused]] const FlushSubnormals flush;
    try {
      job.work(index * job.size, least((index + 1) * job.size, job.count));
    } catch (const std::bad_alloc&) {
      job.out_of_memory = true;
    }
  };
  if (job.size < count)
    threads.run(threads.host, task, ceil_div(count, job.size), &job);
  else if (count > 0)
    task(&job, 0);
  if (job.out_of_memory) throw std::bad_alloc();
}

// Memory that a thread keeps between calls. It holds whatever was last left in it.
class Scratch {
 public:
  float* reserve(i64 floats) {
    if (floats > size_) {
      size_ = 0;
      data_.reset();
      data_.reset(new Floats[ceil_div(floats, LANES)]());
      size_ = floats;
    }
    return reinterpret_cast<float*>(data_.get());
  }

 private:
  std::unique_ptr<Floats[]> data_;
  i64 size_ = 0;
};

// A call's tasks share the first three of the calling thread's. Each task has its own thread's last to
// itself.
static thread_local Scratch mixer_scratch, scan_scratch, linear_scratch, task_scratch;

}  // namespace mamba3::cpu
