"""Starts one process a host, watches them, and starts them again. Imports no JAX."""
