// The state of a running kernel.
#pragma once

#include <vector>

#include "async_copies.h"
#include "device.h"
#include "global_memory.h"
#include "profile.h"
#include "program.h"
#include "shared_memory.h"
#include "warpgroup.h"

namespace gpusim {

struct Launch {
  std::string_view kernel;
  const Program* program;
  Dim3 grid, block;
  u32 dynamic_shared_bytes;
  std::vector<u8> parameters;
  int ordinal;  // of the device
};

// Runs the blocks one after another. A fault throws an Error that names the kernel, thread and instruction.
void run(const Launch& launch, const GlobalMemory& memory, Profile* profile);  // which may be null

inline u64 instructions_run = 0;  // by all warps so far

struct Block;

// Lanes are independent threads, as on Volta and later. Those at the same instruction form a path and run
// together. The path with the lowest address goes first, so paths tend to meet again where the code joins;
// but results never rest on that, because whatever needs other lanes waits for them.
struct Warp {
  struct Path {
    enum State { Ready, Preempted, AtCollective, AtWarpgroup, AtBarrier };
    u32 pc;
    Mask lanes;
    State state;
  };

  Warp(Block& block, u32 index);

  void start();
  bool run();  // until every lane has exited or waits; true if some only gave up their turn

  template <class Word>
  Word* lanes(Register where) const {
    return reinterpret_cast<Word*>(registers + where);
  }
  Mask& predicate(Register where) const { return *lanes<Mask>(where); }
  Warpgroup& warpgroup() const;   // in a kernel that has wgmma
  Mask waiting_at(u32 pc) const;  // the lanes that wait there for their warpgroup

  // Faults if one of the exited lanes went round the instruction instead of returning before it.
  void check_returned_early(Mask exited, const Instruction& at, const char* what) const;
  [[noreturn]] void fault(const Instruction& at, int lane, CUresult code, const std::string& message) const;

  Block& block;
  const u32 index;
  u8* const registers;
  const Mask present;  // the last warp of a block may be short
  Mask live = 0;
  std::vector<Path> paths;
  AsyncCopies copies;

 private:
  template <bool kWatched>
  void follow(u32 pc, Mask lanes);
  void add_path(u32 pc, Mask lanes, Path::State state = Path::Ready);
  void exit(u32 pc, Mask lanes);
  void meet(u32 pc, Mask lanes);

  u32 exit_pc_[kLanes];
};

// Serves every block of a launch in turn.
struct Block {
  Block(const Launch& launch, const GlobalMemory& global);

  void run(const Dim3& block_index);

  u32 pc_of(const Instruction& instruction) const { return &instruction - program.code.data(); }
  Activity* activity_of(const Instruction& in) { return activity.empty() ? nullptr : &activity[pc_of(in)]; }
  bool leads_to(u32 from_pc, u32 to_pc);
  Dim3 thread_index(u32 thread) const;
  std::string explain_copy(u32 thread) const;  // which is under way
  std::string explain_race(const SharedMemory::Race& race, u32 warp) const;
  u8* local_memory(u32 thread) { return local.data() + u64{thread} * program.local_bytes; }

  struct alignas(64) CacheLine {
    u8 bytes[64];
  };

  const Launch& launch;
  const Program& program;
  const GlobalMemory& global;
  const u32 threads, warp_count;
  Dim3 index = {};
  std::vector<CacheLine> register_files;
  std::vector<u8> local;
  SharedMemory shared;
  std::vector<Span> last_span;     // for each instruction, the allocation that it touched last
  std::vector<Activity> activity;  // for each instruction; empty unless a profile is being taken
  Footprint bytes_read, bytes_written;  // by the whole launch, if a profile is being taken
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;  // empty unless the kernel has wgmma
  u32 barrier_votes = 0, barrier_voters = 0;  // of the bar.red that is being released

 private:
  bool release_warpgroups();
  [[noreturn]] void fault_warpgroup(const Warp& warp, u32 pc) const;
  bool release_barrier();

  std::map<u32, std::vector<bool>> reachable_;
};

}  // namespace gpusim
