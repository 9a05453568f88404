#include "installation.h"

#include <cstdlib>
#include <set>
#include <sstream>

namespace gpusim {
namespace {

const char* chosen_version() { return std::getenv("GPUSIM_DRIVER_VERSION"); }

}  // namespace

// The devices are alike, so only their number matters. The list ends at its first entry that is not valid.
int visible_devices() {
  const char *chosen = std::getenv("GPUSIM_DEVICES"), *visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const int installed = chosen ? std::atoi(chosen) : 1;
  if (!visible) return installed;
  std::set<int> listed;
  std::istringstream list(visible);
  for (int number; list >> number && number >= 0 && number < installed && listed.insert(number).second;)
    if (list.get() != ',') break;
  return listed.size();
}

u32 architecture() {
  const char* chosen = std::getenv("GPUSIM_ARCHITECTURE");
  return chosen ? std::atoi(chosen) : 90;
}

u32 most_shared_bytes() {
  switch (architecture()) {
    case 75: return 64 * 1024;
    case 80: return 163 * 1024;
    case 86:
    case 89: return 99 * 1024;
    case 90: return 227 * 1024;
    default: fail(CUDA_ERROR_NO_DEVICE, "GPUSIM_ARCHITECTURE must be 75, 80, 86, 89 or 90");
  }
}

int driver_version() { return chosen_version() ? std::atoi(chosen_version()) : CUDA_VERSION; }

u32 most_parameter_bytes() { return driver_version() >= 12010 ? 32764 : 4096; }

void check_toolkit(int ptx_major, int ptx_minor, bool has_machine_code) {
  if (!chosen_version()) return;  // Triton brings a toolkit of its own, which may be newer than cuda.h
  // PTX 7.x came with CUDA 11.x, and so on. CUDA 12.6 brought no new PTX.
  const int major = ptx_major + 4, minor = ptx_minor + (ptx_major == 8 && ptx_minor >= 6);
  if (has_machine_code && major > driver_version() / 1000)
    fail(CUDA_ERROR_INVALID_IMAGE, "machine code of CUDA ", major, " needs a newer driver");
  if (!has_machine_code && major * 1000 + minor * 10 > driver_version())
    fail(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "PTX ", ptx_major, ".", ptx_minor, " needs a newer driver");
}

}  // namespace gpusim
