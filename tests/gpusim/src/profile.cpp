#include "profile.h"

#include <algorithm>

#include "machine.h"

namespace gpusim {
namespace {

constexpr u32 kSectorBytes = 32, kBanks = 32, kBankBytes = 4;

// Accesses are aligned to their width: each lies in one sector, and two overlap only if they start together.
void count_sectors(Mask lanes, const u64* addresses, const u32* sizes, u64& used, u64& fetched) {
  std::pair<u64, u32> accesses[kLanes];
  int count = 0;
  for_lanes(lanes, [&](int lane) {
    if (sizes[lane]) accesses[count++] = {addresses[lane], sizes[lane]};
  });
  std::sort(accesses, accesses + count);
  for (int i = 0; i < count; ++i) {
    const u64 address = accesses[i].first, next = i + 1 < count ? accesses[i + 1].first : ~u64{0};
    if (next != address) used += accesses[i].second;
    if (next / kSectorBytes != address / kSectorBytes) fetched += kSectorBytes;
  }
}

// A bank serves one word at a time, to all the lanes that want it. Wide accesses are aligned, so their other
// words meet in just the way that their first words do.
u32 wavefronts(Mask lanes, const u64* addresses) {
  u64 words[kLanes];
  u32 distinct = 0, in_bank[kBanks] = {};
  for_lanes(lanes, [&](int lane) {
    const u64 word = addresses[lane] / kBankBytes;
    if (in_bank[word % kBanks] && std::count(words, words + distinct, word)) return;
    words[distinct++] = word;
    ++in_bank[word % kBanks];
  });
  return *std::max_element(in_bank, in_bank + kBanks);
}

// Marks the span of each backward branch that closes a loop with an fma or mma in it.
std::vector<bool> main_loops(Block& block) {
  const std::vector<Instruction>& code = block.program.code;
  const auto multiplies = [](const Instruction& in) {
    return in.tally == Tally::Fma || in.tally == Tally::Mma;
  };
  std::vector<bool> inside(code.size());
  for (u32 pc = 0; pc < code.size(); ++pc) {
    const u32 top = code[pc].target;
    if (code[pc].flow != Flow::Branch || top > pc) continue;
    // nvcc also jumps backward from rare code that it has moved out of line.
    if (std::any_of(&code[top], &code[pc], multiplies) && block.leads_to(top, pc))
      std::fill(inside.begin() + top, inside.begin() + pc + 1, true);
  }
  return inside;
}

}  // namespace

void Activity::load_global(Mask lanes, const u64* addresses, const u32* sizes) {
  count_sectors(lanes, addresses, sizes, load_bytes_used, load_bytes_fetched);
}

void Activity::store_global(Mask lanes, const u64* addresses, const u32* sizes) {
  count_sectors(lanes, addresses, sizes, store_bytes_used, store_bytes_fetched);
}

// Only lanes that are served together can conflict: a whole warp, or as many lanes as make up 128 bytes.
void Activity::access_shared(Mask lanes, const u64* addresses, u32 bytes) {
  ++shared_requests;
  const int together = kBanks * kBankBytes / std::max(bytes, kBankBytes);
  for (int first = 0; first < kLanes; first += together)
    if (const Mask part = lanes & kAllLanes >> (kLanes - together) << first)
      bank_conflicts += wavefronts(part, addresses) - 1;
}

void Activity::add(const Activity& other) {
  for (const auto field : {&Activity::instructions, &Activity::arithmetic, &Activity::fma, &Activity::mma,
                           &Activity::load_bytes_used, &Activity::load_bytes_fetched,
                           &Activity::store_bytes_used, &Activity::store_bytes_fetched,
                           &Activity::shared_requests, &Activity::bank_conflicts})
    this->*field += other.*field;
}

// Accesses are aligned to their width, so the bits of each lie in one word.
void Footprint::add(Mask lanes, const u64* addresses, const u32* sizes) {
  u64 number = ~u64{0};
  Page* page = nullptr;
  for_lanes(lanes, [&](int lane) {
    const u64 address = addresses[lane];
    if (!sizes[lane]) return;
    if (address / kPageBytes != number) page = &pages_[number = address / kPageBytes];
    u64& word = (*page)[address % kPageBytes / 64];
    const u64 bits = ((u64{1} << sizes[lane]) - 1) << address % 64;
    size_ += __builtin_popcountll(bits & ~word);
    word |= bits;
  });
}

void KernelProfile::add_run(Block& block) {
  ++runs;
  bytes_read += block.bytes_read.size();
  bytes_written += block.bytes_written.size();
  const std::vector<bool> in_main_loop = main_loops(block);
  for (size_t pc = 0; pc < block.activity.size(); ++pc) {
    Activity here = block.activity[pc];
    const Tally tally = block.program.code[pc].tally;
    if (tally == Tally::None) here.instructions = 0;
    if (tally == Tally::Arithmetic || tally == Tally::Fma) here.arithmetic = here.instructions;
    if (tally == Tally::Fma) here.fma = here.instructions;
    if (tally == Tally::Mma) here.mma = here.instructions;
    total.add(here);
    if (in_main_loop[pc]) main_loop.add(here);
  }
}

}  // namespace gpusim
