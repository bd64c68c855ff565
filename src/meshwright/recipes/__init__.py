"""A recipe joins a model, its data, a loss and an evaluation for the one training loop."""
