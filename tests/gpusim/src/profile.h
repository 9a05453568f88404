// Counts what kernels do, by warp. tests/gpusim/counting.py mirrors the layouts.
#pragma once

#include <array>
#include <map>
#include <unordered_map>
#include <vector>

#include "common.h"

namespace gpusim {

struct Block;

struct Activity {
  u64 instructions, arithmetic, fma, mma;
  u64 load_bytes_used, load_bytes_fetched, store_bytes_used, store_bytes_fetched;
  u64 shared_requests, bank_conflicts;

  // Each counts one request of a warp, with an address for each lane.
  void load_global(Mask lanes, const u64* addresses, const u32* sizes);
  void store_global(Mask lanes, const u64* addresses, const u32* sizes);
  void access_shared(Mask lanes, const u64* addresses, u32 bytes);

  void add(const Activity& other);
};

// A set of bytes of global memory.
class Footprint {
 public:
  void add(Mask lanes, const u64* addresses, const u32* sizes);
  u64 size() const { return size_; }

 private:
  using Page = std::array<u64, 64>;  // a bit for each byte
  static constexpr u64 kPageBytes = 8 * sizeof(Page);

  std::unordered_map<u64, Page> pages_;
  u64 size_ = 0;
};

struct KernelProfile {
  u64 runs, bytes_read, bytes_written;
  Activity total, main_loop;

  void add_run(Block& block);  // which has served the whole grid
};

using Profile = std::map<std::string, KernelProfile>;

}  // namespace gpusim
