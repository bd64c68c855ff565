"""The training loop and all that it owns: state, optimisers, checkpoints, metrics, the run folder."""
