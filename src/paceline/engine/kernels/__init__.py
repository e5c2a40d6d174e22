"""The native kernels. Each takes one row of a tape's table, and none is specific to a model."""
