// A block's shared memory, with the bookkeeping that finds races.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "async_proxy.h"
#include "program.h"

namespace gpusim {

enum class Access { Read, Write, Atomic, CompareAndSwap };

// Two accesses to one byte race if they come from different threads, one of them writes, they are not both
// atomic, and no __syncthreads or __syncwarp orders them. Three idioms that are safe on hardware are let
// through: threads that all store the same value, volatile accesses within a warp, and the read that seeds an
// atomicCAS loop.
class SharedMemory {
 public:
  SharedMemory(const Program& program, u32 dynamic_bytes, u32 warps);

  void start_block();
  void sync_block();
  void sync_warp(u32 warp, Mask lanes);

  // Whether these bytes lie within one variable.
  bool holds(u64 address, u64 bytes) const {
    return address < data_.size() && bytes <= data_.size() - address && variable_at_[address] &&
           variable_at_[address] == variable_at_[address + bytes - 1];
  }
  std::string explain(u64 address) const;  // where an address is, given that `holds` refused it
  u8* at(u64 address) { return &data_[address]; }

  struct Race {
    u32 thread;
    const char* action;  // what that thread did
  };
  struct Request {
    u32 warp;
    int lane;
    bool is_volatile;
  };

  // Tiled kernels mostly read what nobody writes until the next barrier. Such a read by a whole warp is only
  // put aside, and is recorded if a write comes near it after all. False if the read must be recorded now.
  // The lanes' accesses lie in [start, end).
  bool defer_read(u32 warp, Mask lanes, const u64* addresses, u32 bytes, u32 start, u32 end);
  void before_write(u32 start, u32 end);

  // The destination of a cp.async is closed to every access from its start until its thread waits for it.
  // It then counts as written by that thread.
  void start_copy(u32 thread, u32 address, u32 bytes);
  void finish_copy(const Request& by, u32 address, u32 bytes);
  bool has_copies() const { return copies_ != 0; }
  std::optional<u32> copier(u32 address, u32 bytes) const {
    for (u32 word = address / 4; word <= (address + bytes - 1) / 4; ++word)
      if (copier_[word] != kNobody) return copier_[word];
    return std::nullopt;
  }

  // Records an access that is about to happen, and throws Race if an earlier one conflicts with it.
  // `value` is what a Write will store.
  template <Access kAccess>
  void record(const Request& by, u32 address, u32 bytes, const u8* value) {
    for (u32 done = 0; done < bytes; done += 1 << cell_shift_) {
      Cell& cell = cells_[(address + done) >> cell_shift_];
      if constexpr (kAccess == Access::Write) {
        if (recent(cell.writers) && std::memcmp(at(address + done), value + done, 1 << cell_shift_))
          check(cell.writers, by, "wrote");
      } else {
        check(cell.writers, by, "wrote");
      }
      if constexpr (kAccess == Access::Write || kAccess == Access::Atomic) check(cell.readers, by, "read");
      if constexpr (kAccess == Access::Write || kAccess == Access::Read) {
        if (kAccess == Access::Write || !cell.only_swapped) check(cell.updaters, by, "atomically updated");
        join(kAccess == Access::Write ? cell.writers : cell.readers, by);
      } else {
        cell.only_swapped =
            kAccess == Access::CompareAndSwap && (cell.only_swapped || !recent(cell.updaters));
        join(cell.updaters, by);
      }
    }
  }

  // Throws Race if an earlier write conflicts with a read by all of a warp. The read is not recorded.
  void check_warp_read(u32 warp, u32 address, u32 bytes) const;

  std::optional<AsyncProxy> proxy;  // in a kernel that has wgmma

 private:
  using Time = u32;  // counts synchronisations
  static constexpr u16 kNobody = 0xffff;

  // The threads that accessed a cell in one way since the last barrier: all those of the latest warp to do
  // so, and one from any other warp, which is enough to convict.
  struct Visitors {
    Time time = 0;
    Mask lanes = 0;
    u16 warp = 0, outsider = kNobody;
  };
  struct Cell {
    Visitors writers, readers, updaters;
    bool only_swapped = false;
  };
  struct WarpClock {
    Time all_synced = 0, any_synced = 0;
    Time synced[kLanes][kLanes] =
        {};  // [a][b]: what b did before this time is ordered before what a does now
  };

  struct DeferredRead {
    u32 warp;
    Mask lanes;
    u32 bytes;
    u32 addresses[kLanes];
  };

  // A set of addresses, rounded outward to chunks of 16 bytes.
  class Region {
   public:
    void add(u32 start, u32 end);
    bool touches(u32 start, u32 end) const;
    void clear() { words_.clear(); }

   private:
    std::vector<u64> words_;
  };

  void record_deferred_reads();

  bool recent(const Visitors& visitors) const { return visitors.time >= block_synced_; }

  void check(const Visitors& visitors, const Request& by, const char* action) const {
    if (recent(visitors)) check_recent(visitors, by, action);
  }

  void join(Visitors& visitors, const Request& by) {
    if (!recent(visitors)) {
      visitors.lanes = 0;
      visitors.outsider = kNobody;
    } else if (visitors.warp != by.warp) {
      visitors.outsider = visitors.warp * kLanes + first_lane(visitors.lanes);
      visitors.lanes = 0;
    } else if (visitors.time != now_) {
      visitors.lanes = unordered(visitors, by);
    }
    visitors.time = now_;
    visitors.warp = by.warp;
    visitors.lanes |= lane_bit(by.lane);
  }

  void check_recent(const Visitors& visitors, const Request& by, const char* action) const;
  Mask unordered(const Visitors& visitors, const Request& by) const;

  std::vector<Program::SharedVariable> variables_;
  std::vector<u8> data_;
  std::vector<u16> variable_at_;  // for each byte, its variable's number from 1, or 0
  int cell_shift_;
  std::vector<Cell> cells_;
  std::vector<WarpClock> clocks_;
  Time now_ = 0, block_synced_ = 0;
  std::vector<DeferredRead> deferred_;
  Region written_, deferred_region_;  // since the last barrier
  std::vector<u16> copier_;           // for each word, the thread whose copy to it is under way
  u32 copies_ = 0;
};

}  // namespace gpusim
