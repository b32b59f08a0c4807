"""Native float32 kernels. Numba compiles them for this CPU, so no C++ compiler is needed."""
