// Integer names, lane masks and the one exception type.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

namespace gpusim {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

constexpr int kLanes = 32;
using Mask = u32;  // one bit per lane
constexpr Mask kAllLanes = ~Mask{0};
constexpr u32 kWarpgroupWarps = 4, kWarpgroupThreads = kWarpgroupWarps * kLanes;
constexpr u32 kChunkBytes = 16;  // the unit in which matrices lie in shared memory

inline int first_lane(Mask mask) { return __builtin_ctz(mask); }
inline Mask lane_bit(int lane) { return Mask{1} << lane; }

template <class Visit>
[[gnu::always_inline]] inline void for_lanes(Mask mask, Visit visit) {
  if (mask == kAllLanes)
    for (int lane = 0; lane < kLanes; ++lane) visit(lane);
  else
    for (; mask; mask &= mask - 1) visit(first_lane(mask));
}

template <class T>
T read_as(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class To, class From>
To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return read_as<To>(&value);
}

constexpr u64 round_up(u64 value, u64 step) { return (value + step - 1) / step * step; }

// Fills memory with 0x7ffb, which is a quiet NaN in every float format and a huge integer of every width.
void poison(void* memory, size_t bytes);
constexpr u32 kPoisonWord = 0x7ffb7ffb;

struct Hex {
  u64 value;
};
void append(std::string& text, std::string_view part);
void append(std::string& text, long long part);
void append(std::string& text, Hex part);

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

// Thrown anywhere, and turned into a result code where the driver call returns.
struct Error {
  CUresult code;
  std::string message;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(CUresult code, const Parts&... parts) {
  throw Error{code, concat(parts...)};
}

}  // namespace gpusim
