"""The one training loop, with its optimisers, layouts, checkpoints, metrics and run folder."""
