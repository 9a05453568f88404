// Branches, calls, barriers and fences.
#include "decoder.h"
#include "lanes.h"

namespace gpusim {
namespace {

using ptx::kB32;
using ptx::kPred;

void trap(Warp& warp, const Instruction& in, Mask active) {
  warp.fault(in, first_lane(active), CUDA_ERROR_LAUNCH_FAILED, "the kernel trapped");
}

// `immediate` is the local address of the argument that points to the assertion's text.
void assertion_failed(Warp& warp, const Instruction& in, Mask active) {
  const int lane = first_lane(active);
  const u64 address = read_as<u64>(warp.block.local_memory(warp.index * kLanes + lane) + in.immediate);
  std::string text;
  if (const Span* span = warp.block.global.find(address))
    for (u64 at = address; span->holds(at, 1) && *span->at(at); ++at) text += *span->at(at);
  warp.fault(in, lane, CUDA_ERROR_ASSERT, concat("the assertion `", text, "` failed"));
}

void decode_call(Decoder& d) {
  d.take("uni");
  const bool returns = d.operand(0).form == ptx::Operand::List;
  const std::string_view name = d.operand(returns).name;
  const auto results = returns ? d.items(0) : std::vector<ptx::Operand>();
  const auto arguments =
      d.operand_count() > returns + 1u ? d.items(returns + 1) : std::vector<ptx::Operand>();
  const auto& functions = d.kernel.module.syntax().functions;
  if (const auto callee = functions.find(name); callee != functions.end())
    d.call(callee->second, results, arguments);
  else if (name == "__assertfail" && !arguments.empty())
    d.emit(assertion_failed, {}).immediate = d.symbol(arguments[0].name).place;
  else
    fail(CUDA_ERROR_NOT_SUPPORTED, "the call to `", name,
         "`, which is no function of this module, is not supported");
}

// A barrier's operands are its name, each thread's vote, and the result of bar.red.
void count_votes(Warp& warp, const Instruction& in, Mask active) {
  write_lanes<u32>(warp, in.operand[2], active, [&](int) { return warp.block.barrier_votes; });
}

template <bool kUnanimous>
void tally_votes(Warp& warp, const Instruction& in, Mask active) {
  const bool carried = warp.block.barrier_votes >= (kUnanimous ? warp.block.barrier_voters : 1);
  write_predicate(warp, in.operand[2], carried ? kAllLanes : 0, active);
}

// The forms with a thread count, which wait for only part of a block, are not supported.
void decode_barrier(Decoder& d) {
  d.take("cta");
  d.take("aligned");
  if (d.take("warp") && d.take("sync")) {
    const Register members = d.source(0, kB32);
    d.emit(Flow::SyncWarp, nullptr, {}).members = members;
  } else if (d.take("sync") && d.operand_count() == 1) {
    d.emit(Flow::Barrier, nullptr, {d.source(0, kB32), kTrue});
  } else if (d.take("red") && d.operand_count() == 3) {
    const Handler run = d.take("popc") ? count_votes : d.take("and") ? tally_votes<true> : tally_votes<false>;
    d.take("or");
    d.emit(Flow::Barrier, run, {d.source(1, kB32), d.source(2, kPred), d.result(0, d.take_type())});
  } else {
    d.unknown();
  }
}

void fence_async_proxy(Warp& warp, const Instruction&, Mask active) {
  if (auto& proxy = warp.block.shared.proxy) proxy->fence(warp.index, active);
}

// Every access is seen at once by all threads, so only a fence for wgmma's view of shared memory has a job.
void decode_fence(Decoder& d) {
  if (d.take("proxy")) {
    if (!d.take("async")) d.unknown();
    d.take_any({"shared::cta", "shared::cluster"});
    if (!d.take("global")) d.emit(fence_async_proxy, {});
    return;
  }
  d.take_any({"sc", "acq_rel"});
  d.take_any({"cta", "gl", "gpu", "sys"});
}

}  // namespace

void add_control_rules(Rules& rules) {
  rules["bra"] = [](Decoder& d) {
    d.take("uni");
    d.branch(d.operand(0).name);
  };
  rules["brx"] = [](Decoder& d) {
    d.take("idx");
    d.take("uni");
    d.branch_indexed(d.source(0, kB32), d.operand(1).name);
  };
  rules["ret"] = [](Decoder& d) {
    d.take("uni");
    d.leave();
  };
  rules["exit"] = [](Decoder& d) { d.emit(Flow::Exit, nullptr, {}); };
  rules["trap"] = [](Decoder& d) { d.emit(trap, {}); };
  rules["call"] = decode_call;
  rules["bar"] = rules["barrier"] = decode_barrier;
  rules["membar"] = rules["fence"] = decode_fence;
  rules["nanosleep"] = [](Decoder& d) { d.take("u32"); };
}

}  // namespace gpusim
