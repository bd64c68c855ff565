"""Devices, the mesh, sharding rules and the compile cache."""
