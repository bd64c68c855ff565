"""All of mesh-transformer-jax: its config, checkpoints, records, training step and routes."""
