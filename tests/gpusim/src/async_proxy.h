// Orders wgmma's reads of shared memory, which go through the async proxy, with the threads' own writes.
#pragma once

#include <optional>
#include <vector>

#include "common.h"

namespace gpusim {

// A wgmma sees a write if a fence.proxy.async stands anywhere on the way from one to the other: in the writer
// before the barrier, in all the reading warpgroup after it, or in any thread between two barriers.
// What a wgmma reads is closed to writes until its warpgroup waits, and to others' until the next barrier.
class AsyncProxy {
 public:
  AsyncProxy(u32 bytes, int cell_shift, u32 threads);

  void start_block();
  void sync_block();
  void fence(u32 warp, Mask lanes);

  void record_write(u32 thread, u32 address, u32 bytes);
  // The warpgroup, if any, whose wgmma may still be reading the chunk that this thread wants to write to.
  std::optional<u32> reader(u32 thread, u32 address) const;

  // Each warpgroup numbers its wgmmas from 1.
  void record_read(u32 warpgroup, u32 number, u32 chunk_address);
  void finish_reads(u32 warpgroup, u32 last_number) { warpgroups_[warpgroup].finished = last_number; }
  // A thread whose write to the chunk no fence has passed on to this warpgroup. Races are found elsewhere.
  std::optional<u32> unfenced_writer(u32 warpgroup, u32 chunk_address) const;

 private:
  using Time = u32;  // counts fences and barriers

  struct Write {
    Time time = 0;
    u32 thread = 0;
  };
  struct Warpgroup {
    u32 finished = 0, finished_at_barrier = 0;
    u32 fenced_threads = 0;  // since the last barrier
  };

  int cell_shift_;
  std::vector<Write> writes_;                     // the latest to each cell
  std::vector<Time> fenced_, fenced_at_barrier_;  // for each thread, the time of its latest fence
  std::vector<Warpgroup> warpgroups_;
  std::vector<u32> reads_;  // for each chunk and warpgroup, the latest wgmma to read it
  Time now_ = 0, barrier_ = 0;
  Time visible_ = 0;  // every wgmma sees the writes before this time
};

}  // namespace gpusim
