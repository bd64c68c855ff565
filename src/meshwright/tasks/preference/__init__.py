"""Learning from replies that were chosen or rejected."""
