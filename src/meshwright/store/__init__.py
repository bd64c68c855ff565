"""Where weights are kept: model folders, run folders, checkpoints and exports."""
