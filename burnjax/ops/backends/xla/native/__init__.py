"""The CPU's float32 kernels in C++. `csrc/` has their source, and the modules here call them."""
