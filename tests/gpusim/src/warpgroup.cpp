#include "warpgroup.h"

#include <algorithm>

namespace gpusim {
namespace {

constexpr const char* kAccumulating =
    "no wgmma.wait_group has covered the wgmma that accumulates in this register";
constexpr const char* kFeeding = "no wgmma.wait_group has covered the wgmma that reads A from this register";

}  // namespace

void Warpgroup::start(const Program& program) {
  *this = {};
  states_.resize(program.register_bytes / kRegisterBytes * kWarpgroupWarps);
}

void Warpgroup::wait(u32 keep) {
  for (; groups_.size() > keep; groups_.pop_front()) finished_ = groups_.front();
}

const char* Warpgroup::issue() {
  ++issued_;
  return period_ == 1 ? "there is no wgmma.fence before the first wgmma" : nullptr;
}

const char* Warpgroup::claim_fragment(Register where) {
  for (u32 warp = 0; warp < kWarpgroupWarps; ++warp) {
    State& now = state(warp, where);
    if (under_way(now.accumulating)) return kAccumulating;
    if (now.written == period_) return "a register of A was written with no wgmma.fence since";
    now = {now.accumulating, issued_, now.written, period_, 0};
  }
  return nullptr;
}

const char* Warpgroup::claim_accumulator(Register where, u32 shape) {
  for (u32 warp = 0; warp < kWarpgroupWarps; ++warp) {
    State& now = state(warp, where);
    if (now.shape != shape) {
      if (under_way(now.accumulating)) return kAccumulating;
      if (under_way(now.feeding)) return kFeeding;
      if (now.written == period_ || now.read == period_)
        return "an accumulator was touched with no wgmma.fence since";
    }
    now = {issued_, 0, period_, 0, shape};
  }
  return nullptr;
}

const char* Warpgroup::check(u32 warp, const Program::RegisterUse& use) {
  if (use.is_move) return check_move(warp, use);
  for (const Register where : use.sources) {
    State& now = state(warp, where);
    if (under_way(now.accumulating)) return kAccumulating;
    now.read = period_;
    now.shape = 0;
  }
  for (const Register where : use.results) {
    State& now = state(warp, where);
    if (under_way(now.accumulating)) return kAccumulating;
    if (under_way(now.feeding)) return kFeeding;
    now = {0, 0, period_, 0, 0};
  }
  return nullptr;
}

// NVVM puts moves and constants on either side of a fence or a wait, and ptxas coalesces or hoists them.
// So a move touches nothing, and its result becomes another name for its source.
const char* Warpgroup::check_move(u32 warp, const Program::RegisterUse& use) {
  State moved;
  for (const Register where : use.sources) {
    const State& source = state(warp, where);
    moved.accumulating = std::max(moved.accumulating, source.accumulating);
    moved.written = std::max(moved.written, source.written);
    moved.shape = source.shape;
  }
  for (const Register where : use.results) {
    State& now = state(warp, where);
    if (under_way(now.accumulating) && !under_way(moved.accumulating)) return kAccumulating;
    if (under_way(now.feeding)) return kFeeding;
    now = moved;
  }
  return nullptr;
}

}  // namespace gpusim
