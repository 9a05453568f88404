// cp.async: copies from global to shared memory that finish only when their thread waits for them.
#include "access.h"
#include "address.h"

namespace gpusim {
namespace {

using ptx::kB32;
using ptx::kB64;
using ptx::Space;

// Reads the `size` bytes that one lane copies. A lane that copies none has no use for its address.
template <u32 kBytes>
void read_source(Warp& warp, const Instruction& in, int lane, u64 address, u32 size, u8* value) {
  const auto fault = [&](CUresult code, const std::string& problem) {
    warp.fault(in, lane, code, concat("read of ", size, " bytes at ", Hex{address}, ": ", problem));
  };
  if (size > kBytes) fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, concat("more than the copy's ", kBytes, " bytes"));
  if (!size) return;
  if (address % kBytes) fault(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned");
  Block& block = warp.block;
  Span& span = block.last_span[block.pc_of(in)];
  if (!span.holds(address, size)) {
    const Span* found = block.global.find_from(block.launch.ordinal, address, size);
    if (!found) fault(CUDA_ERROR_ILLEGAL_ADDRESS, block.global.explain(block.launch.ordinal, address));
    span = *found;
  }
  if (size == kBytes) std::memcpy(value, span.at(address), kBytes);  // the usual case, compiled to one move
  else std::memcpy(value, span.at(address), size);
}

// After the destination come the source's base and offset, and how many bytes to read. The data is stored at
// once, but nothing can see it early: until the wait, any access to the destination faults.
template <u32 kBytes>
void start_copy(Warp& warp, const Instruction& in, Mask active) {
  const Source<u64> base(warp, in.operand[1]), offset(warp, in.operand[2]);
  const u32* sizes = warp.lanes<u32>(in.operand[3]);
  u64 sources[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) sources[lane] = base[lane] + offset[lane];
  u8 values[kLanes][kBytes] = {};
  for_lanes(active,
            [&](int lane) { read_source<kBytes>(warp, in, lane, sources[lane], sizes[lane], values[lane]); });
  if (Activity* activity = warp.block.activity_of(in)) {
    activity->load_global(active, sources, sizes);
    warp.block.bytes_read.add(active, sources, sizes);
  }

  SharedMemory& shared = warp.block.shared;
  Pointers pointers;
  locate<Access::Write>(warp, in, active, pointers, values[0]);
  AsyncCopies::PerLane destinations = {};
  for_lanes(active, [&](int lane) {
    std::memcpy(pointers[lane], values[lane], kBytes);
    destinations[lane] = pointers[lane] - shared.at(0);
  });
  warp.copies.start(shared, warp.index, active, destinations, kBytes);
}

void commit_group(Warp& warp, const Instruction&, Mask active) { warp.copies.commit(active); }

void wait_group(Warp& warp, const Instruction& in, Mask active) {
  warp.copies.wait(warp.block.shared, warp.index, active, in.immediate);
}

u32 unless_ignored(u32 size, bool ignored) { return ignored ? 0 : size; }

// The optional fourth operand is a size, or a predicate that says to ignore the source.
Register source_size(Decoder& d, u32 bytes) {
  const Register whole = d.symbols.literal(kB32, bytes);
  if (d.operand_count() - d.take("L2::cache_hint") == 3) return whole;
  const ptx::Operand& given = d.operand(3);
  if (given.form != ptx::Operand::Name || !(d.symbol(given.name).type == ptx::kPred))
    return d.source(3, kB32);
  return d.compute(lanewise<unless_ignored>, kB32, {whole, d.source(3, ptx::kPred)});
}

void decode_copy(Decoder& d) {
  const Address to = take_address(d, 0), from = take_address(d, 1);
  const s64 bytes = d.count(2);
  const Handler run = bytes == 4 ? start_copy<4> : bytes == 8 ? start_copy<8> : start_copy<16>;
  const bool allowed = d.take("cg") ? bytes == 16 : d.take("ca") && (bytes == 4 || bytes == 8 || bytes == 16);
  if (!allowed || to.space != Space::Shared || from.space != Space::Global || from.narrow) d.unknown();
  d.take_any({"L2::64B", "L2::128B", "L2::256B"});
  emit_at(d, run, to, bytes, {from.base, d.symbols.literal(kB64, from.offset), source_size(d, bytes)});
}

void decode_cp(Decoder& d) {
  if (!d.take("async")) d.unknown();
  if (d.take("commit_group")) {
    d.emit(commit_group, {});
  } else if (d.take("wait_group")) {
    d.emit(wait_group, {}).immediate = d.count(0);
  } else if (d.take("wait_all")) {
    d.emit(commit_group, {});
    d.emit(wait_group, {});
  } else {
    decode_copy(d);
  }
}

}  // namespace

void add_async_rules(Rules& rules) { rules["cp"] = decode_cp; }

}  // namespace gpusim
