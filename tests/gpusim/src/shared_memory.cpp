#include "shared_memory.h"

#include <algorithm>
#include <utility>

namespace gpusim {

namespace {

constexpr size_t kMaxDeferredReads = 1 << 15;

// Calls visit(index, bits) for each word of a Region's bitmap that [start, end) touches.
template <class Visit>
void for_words(u32 start, u32 end, Visit visit) {
  const u32 first = start / 16, last = (end - 1) / 16;
  for (u32 word = first / 64; word <= last / 64; ++word)
    visit(word, ~u64{0} << (word == first / 64 ? first % 64 : 0) &
                    ~u64{0} >> (word == last / 64 ? 63 - last % 64 : 0));
}

}  // namespace

void SharedMemory::Region::add(u32 start, u32 end) {
  for_words(start, end, [&](u32 word, u64 bits) {
    if (word >= words_.size()) words_.resize(word + 1);
    words_[word] |= bits;
  });
}

bool SharedMemory::Region::touches(u32 start, u32 end) const {
  u64 common = 0;
  for_words(start, end,
            [&](u32 word, u64 bits) { common |= word < words_.size() ? words_[word] & bits : 0; });
  return common;
}

SharedMemory::SharedMemory(const Program& program, u32 dynamic_bytes, u32 warps)
    : variables_(program.shared_variables), cell_shift_(__builtin_ctz(program.narrowest_shared_access)) {
  if (dynamic_bytes)
    variables_.push_back({"dynamic shared memory", program.dynamic_shared_address, dynamic_bytes});
  const u32 bytes = variables_.empty() ? 0 : variables_.back().address + variables_.back().bytes;
  if (program.has_wgmma) proxy.emplace(bytes, cell_shift_, warps * kLanes);
  if (!bytes) return;
  data_.resize(bytes);
  variable_at_.resize(data_.size());
  for (size_t i = 0; i < variables_.size(); ++i)
    std::fill_n(&variable_at_[variables_[i].address], variables_[i].bytes, i + 1);
  cells_.resize((data_.size() >> cell_shift_) + 1);
  clocks_.resize(warps);
  copier_.resize(data_.size() / 4 + 1, kNobody);
}

void SharedMemory::start_block() {
  for (const auto& variable : variables_) poison(at(variable.address), variable.bytes);
  if (std::exchange(copies_, 0)) std::fill(copier_.begin(), copier_.end(), kNobody);
  if (now_ > Time(-1) / 2) {  // long before the clock could wrap
    std::fill(cells_.begin(), cells_.end(), Cell());
    std::fill(clocks_.begin(), clocks_.end(), WarpClock());
    now_ = 0;
  }
  if (proxy) proxy->start_block();
  sync_block();
}

void SharedMemory::sync_block() {
  block_synced_ = ++now_;
  deferred_.clear();
  deferred_region_.clear();
  written_.clear();
  if (proxy) proxy->sync_block();
}

void SharedMemory::sync_warp(u32 warp, Mask lanes) {
  if (clocks_.empty()) return;
  record_deferred_reads();  // while the clock still shows their time
  WarpClock& clock = clocks_[warp];
  clock.any_synced = ++now_;
  if (lanes == kAllLanes) {
    clock.all_synced = now_;
    return;
  }
  // Ordering is transitive, so the lanes pool what they know.
  Time pooled[kLanes] = {};
  for_lanes(lanes, [&](int a) {
    for (int b = 0; b < kLanes; ++b) pooled[b] = std::max(pooled[b], clock.synced[a][b]);
    pooled[a] = now_;
  });
  for_lanes(lanes, [&](int a) { std::copy_n(pooled, kLanes, clock.synced[a]); });
}

bool SharedMemory::defer_read(u32 warp, Mask lanes, const u64* addresses, u32 bytes, u32 start, u32 end) {
  if (written_.touches(start, end) || deferred_.size() == kMaxDeferredReads) return false;
  deferred_region_.add(start, end);
  DeferredRead read = {warp, lanes, bytes, {}};
  std::copy_n(addresses, kLanes, read.addresses);
  deferred_.push_back(read);
  return true;
}

void SharedMemory::before_write(u32 start, u32 end) {
  if (deferred_region_.touches(start, end)) record_deferred_reads();
  written_.add(start, end);
}

void SharedMemory::start_copy(u32 thread, u32 address, u32 bytes) {
  std::fill_n(&copier_[address / 4], bytes / 4, thread);
  ++copies_;
}

// Nothing has touched these bytes since the copy's start was checked, so there is no race to look for.
void SharedMemory::finish_copy(const Request& by, u32 address, u32 bytes) {
  std::fill_n(&copier_[address / 4], bytes / 4, kNobody);
  --copies_;
  written_.add(address, address + bytes);
  for (u32 cell = address >> cell_shift_; cell < (address + bytes) >> cell_shift_; ++cell)
    join(cells_[cell].writers, by);
  if (proxy) proxy->record_write(by.warp * kLanes + by.lane, address, bytes);
}

void SharedMemory::check_warp_read(u32 warp, u32 address, u32 bytes) const {
  if (!written_.touches(address, address + bytes)) return;
  for (u32 cell = address >> cell_shift_; cell < (address + bytes) >> cell_shift_; ++cell)
    for (int lane = 0; lane < kLanes; ++lane) {
      check(cells_[cell].writers, {warp, lane, false}, "wrote");
      check(cells_[cell].updaters, {warp, lane, false}, "atomically updated");
    }
}

void SharedMemory::record_deferred_reads() {
  for (const DeferredRead& read : deferred_)
    for_lanes(read.lanes, [&](int lane) {
      record<Access::Read>({read.warp, lane, false}, read.addresses[lane], read.bytes, nullptr);
    });
  deferred_.clear();
  deferred_region_.clear();
}

Mask SharedMemory::unordered(const Visitors& visitors, const Request& by) const {
  const WarpClock& clock = clocks_[by.warp];
  if (visitors.time < clock.all_synced) return 0;
  Mask others = visitors.lanes & ~lane_bit(by.lane);
  if (visitors.time < clock.any_synced)
    for_lanes(others, [&](int other) {
      if (visitors.time < clock.synced[by.lane][other]) others &= ~lane_bit(other);
    });
  return others;
}

void SharedMemory::check_recent(const Visitors& visitors, const Request& by, const char* action) const {
  const u32 first_thread = visitors.warp * kLanes;
  if (visitors.warp != by.warp) throw Race{first_thread + first_lane(visitors.lanes), action};
  if (visitors.outsider != kNobody) throw Race{visitors.outsider, action};
  if (by.is_volatile) return;
  if (const Mask others = unordered(visitors, by)) throw Race{first_thread + first_lane(others), action};
}

std::string SharedMemory::explain(u64 address) const {
  if (variables_.empty()) return "out of bounds, as the launch has no shared memory";
  const auto distance = [&](const Program::SharedVariable& variable) {
    const s64 offset = s32(address) - s64(variable.address);
    return std::max(-offset, offset - variable.bytes);
  };
  const auto& nearest =
      *std::min_element(variables_.begin(), variables_.end(),
                        [&](const auto& a, const auto& b) { return distance(a) < distance(b); });
  return concat("out of bounds, at offset ", s32(address) - s64(nearest.address), " of `", nearest.name,
                "`, which has ", nearest.bytes, " bytes");
}

}  // namespace gpusim
