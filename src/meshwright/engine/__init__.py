"""The engine: continuous batching over a paged key-value cache, sampling, and text out."""
