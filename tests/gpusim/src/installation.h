// What the environment says of the simulated machine: its devices, and the age of its driver.
#pragma once

#include "common.h"

namespace gpusim {

int visible_devices();
u32 architecture();  // 90 stands for sm_90
u32 most_shared_bytes();  // for a block that opts in
int driver_version();  // 12080 stands for CUDA 12.8
u32 most_parameter_bytes();

// Fails if the driver is too old for what the toolkit with this version of PTX made.
void check_toolkit(int ptx_major, int ptx_minor, bool has_machine_code);

}  // namespace gpusim
