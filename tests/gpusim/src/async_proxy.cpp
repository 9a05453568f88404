#include "async_proxy.h"

#include <algorithm>
#include <utility>

namespace gpusim {

AsyncProxy::AsyncProxy(u32 bytes, int cell_shift, u32 threads)
    : cell_shift_(cell_shift),
      writes_((bytes >> cell_shift) + 1),
      fenced_(threads),
      fenced_at_barrier_(threads),
      warpgroups_(round_up(threads, kWarpgroupThreads) / kWarpgroupThreads),
      reads_((bytes / kChunkBytes + 1) * warpgroups_.size()) {}

void AsyncProxy::start_block() {
  std::fill(reads_.begin(), reads_.end(), 0);
  std::fill(warpgroups_.begin(), warpgroups_.end(), Warpgroup());
  visible_ = barrier_ = ++now_;
}

void AsyncProxy::sync_block() {
  for (Warpgroup& warpgroup : warpgroups_) {
    if (std::exchange(warpgroup.fenced_threads, 0)) visible_ = barrier_;
    warpgroup.finished_at_barrier = warpgroup.finished;
  }
  fenced_at_barrier_ = fenced_;
  barrier_ = ++now_;
}

void AsyncProxy::fence(u32 warp, Mask lanes) {
  ++now_;
  for_lanes(lanes, [&](int lane) {
    const Time previous = std::exchange(fenced_[warp * kLanes + lane], now_);
    warpgroups_[warp / kWarpgroupWarps].fenced_threads += previous < barrier_;
  });
}

void AsyncProxy::record_write(u32 thread, u32 address, u32 bytes) {
  std::fill_n(&writes_[address >> cell_shift_], bytes >> cell_shift_, Write{now_, thread});
}

std::optional<u32> AsyncProxy::reader(u32 thread, u32 address) const {
  const u32* latest = &reads_[address / kChunkBytes * warpgroups_.size()];
  for (u32 i = 0; i < warpgroups_.size(); ++i) {
    const bool own = i == thread / kWarpgroupThreads;
    if (latest[i] > (own ? warpgroups_[i].finished : warpgroups_[i].finished_at_barrier)) return i;
  }
  return std::nullopt;
}

void AsyncProxy::record_read(u32 warpgroup, u32 number, u32 chunk_address) {
  reads_[chunk_address / kChunkBytes * warpgroups_.size() + warpgroup] = number;
}

std::optional<u32> AsyncProxy::unfenced_writer(u32 warpgroup, u32 chunk_address) const {
  const Time visible = warpgroups_[warpgroup].fenced_threads == kWarpgroupThreads ? barrier_ : visible_;
  for (u32 cell = chunk_address >> cell_shift_; cell < (chunk_address + kChunkBytes) >> cell_shift_; ++cell) {
    const auto [time, thread] = writes_[cell];
    if (time < visible) continue;
    // A write since the barrier that is no race comes from the reading warp itself.
    if (time >= (time < barrier_ ? fenced_at_barrier_ : fenced_)[thread]) return thread;
  }
  return std::nullopt;
}

}  // namespace gpusim
