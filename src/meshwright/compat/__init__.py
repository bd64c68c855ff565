"""Other projects' configs, checkpoints and routes, for the people who come from them."""
