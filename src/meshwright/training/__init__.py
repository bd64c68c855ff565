"""The one training loop, with its planner, optimisers, metrics and report."""
