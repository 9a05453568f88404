#include "access.h"

#include <algorithm>

namespace gpusim {
namespace {

using ptx::Space;

template <Access kAccess>
class Locator {
 public:
  Locator(Warp& warp, const Instruction& in, Pointers& pointers, const u8* values)
      : warp_(warp),
        block_(warp.block),
        in_(in),
        operand_(bit_cast<MemoryOperand>(in.target)),
        bytes_(operand_.bytes),
        pointers_(pointers),
        values_(values) {
    if (operand_.narrow_address) {
      const u32* base = warp.lanes<u32>(in.operand[0]);
      for (int lane = 0; lane < kLanes; ++lane) address_[lane] = u32(base[lane] + in.immediate);
    } else {
      const u64* base = warp.lanes<u64>(in.operand[0]);
      for (int lane = 0; lane < kLanes; ++lane) address_[lane] = base[lane] + in.immediate;
    }
  }

  void locate(Mask active) {
    const u64 low_bits = bytes_ - 1;
    if (const Mask misaligned = active & where([=](u64 address) { return (address & low_bits) != 0; }))
      fault(first_lane(misaligned), CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned");
    switch (Space(operand_.space)) {
      case Space::Shared: return shared(active);
      case Space::Local: return local(active);
      case Space::Param: return parameters(active);
      case Space::Generic: return generic(active);
      default: return global(active);
    }
  }

 private:
  template <class Test>
  Mask where(Test test) const {
    Mask lanes = 0;
    for (int lane = 0; lane < kLanes; ++lane) lanes |= Mask{test(address_[lane])} << lane;
    return lanes;
  }

  Mask within(const Span& span) const {
    if (span.bytes < bytes_) return 0;
    return where(
        [start = span.address, last = span.bytes - bytes_](u64 address) { return address - start <= last; });
  }

  // Sets the pointers of lanes whose host addresses all differ from their device addresses by `shift`.
  void point(Mask active, u64 shift) {
    u8** __restrict pointers = pointers_;
    for_lanes(active, [&](int lane) { pointers[lane] = reinterpret_cast<u8*>(address_[lane] + shift); });
  }

  void generic(Mask active) {
    const auto enter = [&](u64 window) {
      const Mask inside = active & within({window, kWindowBytes});
      for_lanes(inside, [&](int lane) { address_[lane] -= window; });
      active &= ~inside;
      return inside;
    };
    if (const Mask lanes = enter(kSharedWindow)) shared(lanes);
    if (const Mask lanes = enter(kLocalWindow)) local(lanes);
    if (const Mask lanes = enter(kParamWindow)) parameters(lanes);
    if (active) global(active);
  }

  // An instruction nearly always stays within the allocation that it touched last, so that is tried first.
  void global(Mask active) {
    if (Activity* activity = block_.activity_of(in_)) count_global(*activity, active);
    Span& span = block_.last_span[block_.pc_of(in_)];
    if (!(active & ~within(span))) return point(active, reinterpret_cast<u64>(span.data) - span.address);
    for_lanes(active, [&](int lane) {
      if (!span.holds(address_[lane], bytes_)) {
        const int ordinal = block_.launch.ordinal;
        const Span* found = block_.global.find_from(ordinal, address_[lane], bytes_);
        if (!found) fault(lane, CUDA_ERROR_ILLEGAL_ADDRESS, block_.global.explain(ordinal, address_[lane]));
        span = *found;
      }
      pointers_[lane] = span.at(address_[lane]);
    });
  }

  void count_global(Activity& activity, Mask active) const {
    if (Space(operand_.space) == Space::Const) return;
    u32 sizes[kLanes];
    std::fill_n(sizes, kLanes, bytes_);
    if (kAccess == Access::Read) activity.load_global(active, address_, sizes);
    else activity.store_global(active, address_, sizes);
    if (kAccess != Access::Write) block_.bytes_read.add(active, address_, sizes);
    if (kAccess != Access::Read) block_.bytes_written.add(active, address_, sizes);
  }

  void shared(Mask active) {
    if (Activity* activity = block_.activity_of(in_)) activity->access_shared(active, address_, bytes_);
    SharedMemory& memory = block_.shared;
    u64 lowest = ~u64{0}, highest = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      const u64 idle = u64{active >> lane & 1} - 1;
      lowest = std::min(lowest, address_[lane] | idle);
      highest = std::max(highest, address_[lane] & ~idle);
    }
    if (highest >= kWindowBytes || !memory.holds(lowest, highest + bytes_ - lowest))
      for_lanes(active, [&](int lane) {
        if (!memory.holds(address_[lane], bytes_))
          fault(lane, CUDA_ERROR_ILLEGAL_ADDRESS, "shared memory " + memory.explain(address_[lane]));
      });
    if (memory.has_copies())
      for_lanes(active, [&](int lane) {
        if (const auto thread = memory.copier(address_[lane], bytes_))
          fault(lane, CUDA_ERROR_LAUNCH_FAILED, block_.explain_copy(*thread));
      });
    if (kAccess != Access::Read && memory.proxy) check_wgmma_reads(*memory.proxy, active);
    point(active, reinterpret_cast<u64>(memory.at(0)));
    if (kAccess != Access::Read) memory.before_write(lowest, highest + bytes_);
    else if (memory.defer_read(warp_.index, active, address_, bytes_, lowest, highest + bytes_)) return;
    check_races(active);
  }

  void check_wgmma_reads(AsyncProxy& proxy, Mask active) {
    for_lanes(active, [&](int lane) {
      const u32 thread = warp_.index * kLanes + lane;
      if (const auto reader = proxy.reader(thread, address_[lane]))
        fault(lane, CUDA_ERROR_LAUNCH_FAILED,
              concat("a wgmma of warpgroup ", *reader, " reads this shared memory, with no wgmma.wait_group",
                     *reader == thread / kWarpgroupThreads ? "" : " and then __syncthreads", " since"));
      proxy.record_write(thread, address_[lane], bytes_);
    });
  }

  void check_races(Mask active) {
    SharedMemory::Request request = {warp_.index, 0, in_.is_volatile};
    try {
      for_lanes(active, [&](int lane) {
        request.lane = lane;
        const u8* value = kAccess == Access::Write ? values_ + lane * bytes_ : nullptr;
        block_.shared.record<kAccess>(request, address_[lane], bytes_, value);
        if (value) std::memcpy(pointers_[lane], value, bytes_);  // for the next lane to be compared with
      });
    } catch (const SharedMemory::Race& race) {
      fault(request.lane, CUDA_ERROR_LAUNCH_FAILED, block_.explain_race(race, warp_.index));
    }
  }

  void local(Mask active) {
    const Span frame = {0, block_.program.local_bytes};
    if (const Mask outside = active & ~within(frame))
      fault(first_lane(outside), CUDA_ERROR_ILLEGAL_ADDRESS,
            concat("out of bounds of the thread's ", frame.bytes, " bytes of local memory"));
    for_lanes(active, [&](int lane) {
      pointers_[lane] = block_.local_memory(warp_.index * kLanes + lane) + address_[lane];
    });
  }

  void parameters(Mask active) {
    const std::vector<u8>& data = block_.launch.parameters;
    if (kAccess != Access::Read)
      fault(first_lane(active), CUDA_ERROR_ILLEGAL_ADDRESS, "parameters are read-only");
    if (const Mask outside = active & ~within({0, data.size()}))
      fault(first_lane(outside), CUDA_ERROR_ILLEGAL_ADDRESS, "out of bounds of the kernel's parameters");
    for_lanes(active, [&](int lane) { pointers_[lane] = const_cast<u8*>(&data[address_[lane]]); });
  }

  [[noreturn, gnu::cold, gnu::noinline]] void fault(int lane, CUresult code,
                                                    const std::string& problem) const {
    const char* action = kAccess == Access::Read    ? "read"
                         : kAccess == Access::Write ? "write"
                                                    : "atomic update";
    warp_.fault(in_, lane, code,
                concat(action, " of ", bytes_, " bytes at ", Hex{address_[lane]}, ": ", problem));
  }

  alignas(64) u64 address_[kLanes];
  Warp& warp_;
  Block& block_;
  const Instruction& in_;
  const MemoryOperand operand_;
  const u32 bytes_;
  u8** const pointers_;
  const u8* const values_;
};

}  // namespace

template <Access kAccess>
void locate(Warp& warp, const Instruction& in, Mask active, Pointers& pointers, const u8* values) {
  Locator<kAccess>(warp, in, pointers, values).locate(active);
}

template void locate<Access::Read>(Warp&, const Instruction&, Mask, Pointers&, const u8*);
template void locate<Access::Write>(Warp&, const Instruction&, Mask, Pointers&, const u8*);
template void locate<Access::Atomic>(Warp&, const Instruction&, Mask, Pointers&, const u8*);
template void locate<Access::CompareAndSwap>(Warp&, const Instruction&, Mask, Pointers&, const u8*);

}  // namespace gpusim
