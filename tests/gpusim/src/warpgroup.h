// The wgmmas that a warpgroup has under way, and the rules for the registers that they use.
#pragma once

#include <deque>
#include <vector>

#include "program.h"

namespace gpusim {

// A wgmma is computed when it is issued. Nothing can tell, because until the wait that covers it, reading its
// accumulators or writing any of its registers faults. The checks return the problem, or null.
class Warpgroup {
 public:
  void start(const Program& program);

  void fence() { ++period_; }
  void commit() { groups_.push_back(issued_); }
  void wait(u32 keep);  // finishes the committed groups, except for the latest `keep`

  // Numbers a new wgmma, which then claims its registers. `shape` is not 0.
  const char* issue();
  const char* claim_fragment(Register where);
  const char* claim_accumulator(Register where, u32 shape);

  // For every other instruction of the warp with this index in the warpgroup.
  const char* check(u32 warp, const Program::RegisterUse& use);

  u32 issued() const { return issued_; }
  u32 finished() const { return finished_; }

 private:
  struct State {
    u32 accumulating = 0, feeding = 0;  // the latest wgmma to have it as an accumulator, and as part of A
    u32 written = 0, read = 0;          // in which period
    u32 shape = 0;                      // of the wgmma that accumulated here, if nothing has touched it since
  };

  State& state(u32 warp, Register where) { return states_[where / kRegisterBytes * kWarpgroupWarps + warp]; }
  bool under_way(u32 number) const { return number > finished_; }
  const char* check_move(u32 warp, const Program::RegisterUse& use);

  std::vector<State> states_;
  std::deque<u32> groups_;  // the last wgmma of each
  u32 issued_ = 0, finished_ = 0;
  u32 period_ = 1;  // each wgmma.fence starts a new one
};

}  // namespace gpusim
