"""The lowered program: buffers, loop nests, kernels and steps."""
