"""`doctor --selftest`: checks Meshwright's own arithmetic on the devices that are here, and times it."""
