// Runs a grid: blocks one after another, and a block's warps in turn from barrier to barrier.
#include <algorithm>
#include <cfenv>

#include "machine.h"

namespace gpusim {
namespace {

// The host may have changed the rounding mode, or be flushing subnormals.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

}  // namespace

void run(const Launch& launch, const GlobalMemory& memory, Profile* profile) {
  const DefaultFloatEnvironment environment;
  Block block(launch, memory);
  if (profile) block.activity.resize(block.program.code.size());
  for (u32 z = 0; z < launch.grid[2]; ++z)
    for (u32 y = 0; y < launch.grid[1]; ++y)
      for (u32 x = 0; x < launch.grid[0]; ++x) block.run({x, y, z});
  if (profile) (*profile)[std::string(launch.kernel)].add_run(block);
}

Block::Block(const Launch& launch, const GlobalMemory& global)
    : launch(launch),
      program(*launch.program),
      global(global),
      threads(volume(launch.block)),
      warp_count(round_up(threads, kLanes) / kLanes),
      register_files(u64{warp_count} * program.register_bytes / sizeof(CacheLine)),
      local(u64{threads} * program.local_bytes),
      shared(program, launch.dynamic_shared_bytes, warp_count),
      last_span(program.code.size()) {
  warps.reserve(warp_count);
  for (u32 warp = 0; warp < warp_count; ++warp) warps.emplace_back(*this, warp);
  if (program.has_wgmma) warpgroups.resize(round_up(warp_count, kWarpgroupWarps) / kWarpgroupWarps);
}

void Block::run(const Dim3& block_index) {
  index = block_index;
  poison(local.data(), local.size());
  shared.start_block();
  for (Warp& warp : warps) warp.start();
  for (Warpgroup& warpgroup : warpgroups) warpgroup.start(program);
  for (bool more = true; more;) {
    more = false;
    for (Warp& warp : warps) more |= warp.run();
    more |= release_warpgroups();
    more = more || release_barrier();
  }
}

// Runs the instruction of each warpgroup whose threads have all come to it. That orders no memory.
bool Block::release_warpgroups() {
  bool released = false;
  for (u32 index = 0; program.has_wgmma && index + kWarpgroupWarps <= warp_count; index += kWarpgroupWarps) {
    Warp *const first = &warps[index], *const end = first + kWarpgroupWarps;
    if (first->paths.empty()) continue;
    const u32 pc = first->paths[0].pc;
    if (std::any_of(first, end, [&](const Warp& warp) { return warp.waiting_at(pc) != kAllLanes; })) continue;
    program.code[pc].run(*first, program.code[pc], kAllLanes);
    for (Warp* warp = first; warp != end; ++warp)
      warp->paths.assign(1, {pc + 1, kAllLanes, Warp::Path::Ready});
    released = true;
  }
  return released;
}

// Names a thread for which `warp` waits in vain.
void Block::fault_warpgroup(const Warp& warp, u32 pc) const {
  u32 absent = warp.index / kWarpgroupWarps * kWarpgroupThreads;
  while (absent < threads && warps[absent / kLanes].waiting_at(pc) & lane_bit(absent % kLanes)) ++absent;
  warp.fault(program.code[pc], first_lane(warp.waiting_at(pc)), CUDA_ERROR_LAUNCH_FAILED,
             concat("all 128 threads of the warpgroup must take part, and ",
                    absent < threads ? concat("thread ", to_text(thread_index(absent)), " does not arrive")
                                     : concat("the block has only ", threads)));
}

// Called when no thread can go on. Either all have exited, or all that are left wait at one barrier.
bool Block::release_barrier() {
  const Instruction* barrier = nullptr;
  u32 name = 0;
  barrier_votes = barrier_voters = 0;
  for (Warp& warp : warps) {
    for (const Warp::Path& path : warp.paths) {
      const Instruction& in = program.code[path.pc];
      const int lane = first_lane(path.lanes);
      if (path.state == Warp::Path::AtCollective)
        warp.fault(in, lane, CUDA_ERROR_LAUNCH_FAILED,
                   concat("the mask ", Hex{warp.lanes<Mask>(in.members)[lane]},
                          " names lanes that do not arrive with the same mask"));
      if (path.state == Warp::Path::AtWarpgroup) fault_warpgroup(warp, path.pc);
      if (!barrier) {
        barrier = &in;
        name = warp.lanes<u32>(in.operand[0])[lane];
      }
      if (&in != barrier || warp.lanes<u32>(in.operand[0])[lane] != name)
        warp.fault(in, lane, CUDA_ERROR_LAUNCH_FAILED, "the block's threads wait at different barriers");
      barrier_votes += __builtin_popcount(path.lanes & warp.predicate(in.operand[1]));
      barrier_voters += __builtin_popcount(path.lanes);
    }
  }
  if (!barrier) return false;
  for (Warp& warp : warps) {
    warp.check_returned_early(warp.present & ~warp.live, *barrier, "a barrier where others wait");
    if (!warp.live) continue;
    if (barrier->run) barrier->run(warp, *barrier, warp.live);
    warp.paths.assign(1, {pc_of(*barrier) + 1, warp.live, Warp::Path::Ready});
  }
  shared.sync_block();
  return true;
}

bool Block::leads_to(u32 from_pc, u32 to_pc) {
  std::vector<bool>& seen = reachable_[from_pc];
  if (!seen.empty()) return seen[to_pc];
  seen.resize(program.code.size());
  for (std::vector<u32> pending = {from_pc}; !pending.empty();) {
    const u32 pc = pending.back();
    pending.pop_back();
    if (seen[pc]) continue;
    seen[pc] = true;
    const Instruction& in = program.code[pc];
    if (in.flow == Flow::Branch) pending.push_back(in.target);
    if (in.flow == Flow::Switch)
      for (const u32 target : program.jump_tables[in.target]) pending.push_back(target);
    const bool leaves = in.flow == Flow::Branch || in.flow == Flow::Switch || in.flow == Flow::Exit;
    if (!leaves || in.guard != kTrue || in.guard_flip) pending.push_back(pc + 1);
  }
  return seen[to_pc];
}

Dim3 Block::thread_index(u32 thread) const {
  const Dim3& size = launch.block;
  return {thread % size[0], thread / size[0] % size[1], thread / size[0] / size[1]};
}

std::string Block::explain_copy(u32 thread) const {
  return concat("thread ", to_text(thread_index(thread)),
                " has not waited for its cp.async to this shared memory");
}

std::string Block::explain_race(const SharedMemory::Race& race, u32 warp) const {
  return concat("shared-memory race with thread ", to_text(thread_index(race.thread)), ", which ",
                race.action, " it with no ", race.thread / kLanes == warp ? "__syncwarp" : "__syncthreads",
                " since");
}

}  // namespace gpusim
