"""What CUDA and OpenCL share: one generator, its kinds of kernel, and the autotuner."""
