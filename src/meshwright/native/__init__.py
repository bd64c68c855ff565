"""The CPU kernels' C++ source, and how it is compiled on the user's machine. Imports no JAX."""
