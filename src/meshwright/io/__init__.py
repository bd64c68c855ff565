"""Files, buckets, the hub and the terminal: plumbing that knows nothing of models."""
