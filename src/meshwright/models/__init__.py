"""Models: arithmetic only, no I/O."""
