"""The C and CUDA compilers, and the cache of what they make."""
