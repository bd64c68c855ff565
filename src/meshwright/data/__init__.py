"""From files to batches, deterministic and resumable."""
