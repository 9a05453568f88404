// Schedules the lanes of one warp.
#include <algorithm>
#include <cctype>

#include "machine.h"

namespace gpusim {
namespace {

// A path gives up its turn after this many backward branches, so that a spin loop starves nobody.
constexpr int kLoopsPerTurn = 1 << 14;

u32 special_value(const Warp& warp, const Program::SpecialRegister& special, int lane) {
  const Block& block = warp.block;
  const Mask self = lane_bit(lane), below = self - 1;
  switch (special.which) {
    case Special::ThreadIndex: return block.thread_index(warp.index * kLanes + lane)[special.axis];
    case Special::BlockSize: return block.launch.block[special.axis];
    case Special::BlockIndex: return block.index[special.axis];
    case Special::GridSize: return block.launch.grid[special.axis];
    case Special::Lane: return lane;
    case Special::WarpIndex: return warp.index;
    case Special::LanesEqual: return self;
    case Special::LanesBelow: return below;
    case Special::LanesUpTo: return below | self;
    case Special::LanesAbove: return ~(below | self);
    case Special::LanesFrom: return ~below;
    case Special::DynamicSharedBytes: return block.launch.dynamic_shared_bytes;
  }
  __builtin_unreachable();
}

std::string on_one_line(std::string_view text) {
  std::string line;
  for (const char c : text) {
    if (!std::isspace(u8(c))) line += c;
    else if (!line.empty() && line.back() != ' ') line += ' ';
  }
  return line;
}

}  // namespace

Warp::Warp(Block& block, u32 index)
    : block(block),
      index(index),
      registers(reinterpret_cast<u8*>(block.register_files.data()) +
                u64{index} * block.program.register_bytes),
      present(kAllLanes >> (kLanes - std::min<u32>(kLanes, block.threads - index * kLanes))) {
  poison(registers, block.program.register_bytes);
  for (const auto& [where, bits, value] : block.program.literals) {
    if (bits == 1) predicate(where) = value ? kAllLanes : 0;
    else if (bits == 32) std::fill_n(lanes<u32>(where), kLanes, value);
    else std::fill_n(lanes<u64>(where), kLanes, value);
  }
  for (const auto& special : block.program.specials)
    for (int lane = 0; lane < kLanes; ++lane)
      lanes<u32>(special.where)[lane] = special_value(*this, special, lane);
}

void Warp::start() {
  for (const auto& special : block.program.specials)
    if (special.which == Special::BlockIndex)
      std::fill_n(lanes<u32>(special.where), kLanes, block.index[special.axis]);
  live = present;
  copies.clear();
  paths.assign(1, {0, present, Path::Ready});
}

bool Warp::run() {
  for (;;) {
    auto lowest = paths.end();
    for (auto path = paths.begin(); path != paths.end(); ++path)
      if (path->state == Path::Ready && (lowest == paths.end() || path->pc < lowest->pc)) lowest = path;
    if (lowest == paths.end()) break;
    const Path path = *lowest;
    paths.erase(lowest);
    if (block.activity.empty() && !block.program.has_wgmma) follow<false>(path.pc, path.lanes);
    else follow<true>(path.pc, path.lanes);
  }
  bool preempted = false;
  for (Path& path : paths)
    if (path.state == Path::Preempted) {
      path.state = Path::Ready;
      preempted = true;
    }
  return preempted;
}

Warpgroup& Warp::warpgroup() const { return block.warpgroups[index / kWarpgroupWarps]; }

Mask Warp::waiting_at(u32 pc) const {
  for (const Path& path : paths)
    if (path.pc == pc && path.state == Path::AtWarpgroup) return path.lanes;
  return 0;
}

void Warp::add_path(u32 pc, Mask lanes, Path::State state) {
  if (!lanes) return;
  for (Path& path : paths)
    if (path.pc == pc && path.state == state) {
      path.lanes |= lanes;
      return;
    }
  paths.push_back({pc, lanes, state});
}

// The interpreter's inner loop: runs one path until it splits, waits, or catches up with another.
// A watched one also counts for the profile, or checks the registers that wgmma uses.
template <bool kWatched>
void Warp::follow(u32 pc, Mask mask) {
  u32 next_path = ~0u;
  for (const Path& path : paths)
    if (path.state == Path::Ready && path.pc > pc) next_path = std::min(next_path, path.pc);

  const Instruction* const code = block.program.code.data();
  for (int loops = 0; pc < next_path;) {
    const Instruction& in = code[pc];
    ++instructions_run;
    if (kWatched && !block.activity.empty()) ++block.activity[pc].instructions;
    const Mask active = mask & (predicate(in.guard) ^ in.guard_flip);
    if (!active) {
      ++pc;
      continue;
    }
    if (kWatched && block.program.has_wgmma)
      if (const char* problem = warpgroup().check(index % kWarpgroupWarps, block.program.register_uses[pc]))
        fault(in, first_lane(active), CUDA_ERROR_LAUNCH_FAILED, problem);
    switch (in.flow) {
      case Flow::Next:
        in.run(*this, in, active);
        ++pc;
        continue;
      case Flow::Branch:
        if (active != mask) {
          add_path(in.target, active);
          break;
        }
        if (in.target <= pc && ++loops == kLoopsPerTurn) return add_path(in.target, mask, Path::Preempted);
        pc = in.target;
        continue;
      case Flow::Switch:
        for_lanes(active, [&](int lane) {
          const std::vector<u32>& table = block.program.jump_tables[in.target];
          const u32 choice = lanes<u32>(in.operand[0])[lane];
          if (choice >= table.size())
            fault(in, lane, CUDA_ERROR_INVALID_PC, concat("no branch target ", choice));
          add_path(table[choice], lane_bit(lane));
        });
        break;
      case Flow::Exit: exit(pc, active); break;
      case Flow::WholeWarp:
        if (active == kAllLanes) {
          in.run(*this, in, active);
          ++pc;
          continue;
        }
        [[fallthrough]];
      case Flow::Collective:
      case Flow::SyncWarp: meet(pc, active); break;
      case Flow::Warpgroup: add_path(pc, active, Path::AtWarpgroup); break;
      case Flow::Barrier: add_path(pc, active, Path::AtBarrier); break;
    }
    return add_path(pc + 1, mask & ~active);
  }
  add_path(pc, mask);
}

void Warp::exit(u32 pc, Mask leaving) {
  live &= ~leaving;
  for_lanes(leaving, [&](int lane) { exit_pc_[lane] = pc; });
  for (Path& path : paths)  // they may have been waiting for these lanes
    if (path.state == Path::AtCollective) path.state = Path::Ready;
}

// Brings lanes to the collective at `pc`, and releases each group of lanes that is now complete.
void Warp::meet(u32 pc, Mask arriving) {
  const Instruction* const code = block.program.code.data();
  const Instruction& in = code[pc];
  add_path(pc, arriving, Path::AtCollective);

  const auto takes_part = [&](const Path& path) {
    return path.state == Path::AtCollective &&
           (path.pc == pc || (in.flow == Flow::SyncWarp && code[path.pc].flow == Flow::SyncWarp));
  };
  const auto naming = [&](const Path& path, Mask members) {
    const Mask* named = lanes<Mask>(code[path.pc].members);
    Mask same = 0;
    for (int lane = 0; lane < kLanes; ++lane) same |= Mask{named[lane] == members} << lane;
    return same & path.lanes;
  };

  while (arriving) {
    const int leader = first_lane(arriving);
    const Mask members = lanes<Mask>(in.members)[leader];
    Mask group = 0;
    for (const Path& path : paths)
      if (takes_part(path)) group |= naming(path, members);
    if (const Mask strangers = group & ~members)
      fault(in, first_lane(strangers), CUDA_ERROR_ILLEGAL_INSTRUCTION,
            concat("the mask ", Hex{members}, " does not name the lane that uses it"));
    arriving &= ~group;
    if (group != (members & live)) continue;

    const Mask exited = members & present & ~live;
    check_returned_early(exited, in, "a warp-wide operation whose mask names it");
    if (in.flow == Flow::WholeWarp && group != kAllLanes)
      fault(in, leader, CUDA_ERROR_LAUNCH_FAILED,
            concat("all 32 lanes must take part, and lane ", first_lane(~group),
                   " has returned or is absent"));
    if (in.flow == Flow::SyncWarp) block.shared.sync_warp(index, group | exited | (members & ~present));
    else in.run(*this, in, group);
    for (size_t i = 0, count = paths.size(); i < count; ++i) {
      if (!takes_part(paths[i])) continue;
      const Mask released = paths[i].lanes & group;
      paths[i].lanes &= ~group;
      add_path(paths[i].pc + 1, released);
    }
    paths.erase(std::remove_if(paths.begin(), paths.end(), [](const Path& path) { return !path.lanes; }),
                paths.end());
  }
}

void Warp::check_returned_early(Mask exited, const Instruction& at, const char* what) const {
  for_lanes(exited, [&](int lane) {
    if (block.leads_to(block.pc_of(at), exit_pc_[lane]))
      fault(at, lane, CUDA_ERROR_LAUNCH_FAILED, concat("this thread does not arrive at ", what));
  });
}

void Warp::fault(const Instruction& at, int lane, CUresult code, const std::string& message) const {
  fail(code, "kernel `", block.launch.kernel, "`, block ", to_text(block.index), ", thread ",
       to_text(block.thread_index(index * kLanes + lane)), ": ", message, ", in `",
       on_one_line(block.program.source[block.pc_of(at)]), "`");
}

}  // namespace gpusim
