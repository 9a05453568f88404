// The limits of the simulated device, which are those of an H100. installation.h has those that vary.
#pragma once

#include <array>

#include "common.h"

namespace gpusim {

using Dim3 = std::array<u32, 3>;

inline u64 volume(const Dim3& size) { return u64{size[0]} * size[1] * size[2]; }
inline std::string to_text(const Dim3& v) { return concat("(", v[0], ", ", v[1], ", ", v[2], ")"); }

namespace device {

constexpr const char* kName = "Simulated GPU (gpusim)";
constexpr int kMultiprocessors = 132;
constexpr Dim3 kMaxGrid = {0x7fffffff, 65535, 65535};
constexpr Dim3 kMaxBlock = {1024, 1024, 64};
constexpr u32 kMaxThreadsPerBlock = 1024;
constexpr u32 kRegistersPerBlock = 65536;
constexpr u32 kSharedBytes = 48 * 1024;
constexpr u32 kLocalBytes = 512 * 1024;
constexpr u64 kMemoryBytes = u64{80} << 30;

}  // namespace device
}  // namespace gpusim
