"""Compiled code. `language` writes a tape's kernels for LLVM, and Numba compiles the walk that calls them."""
