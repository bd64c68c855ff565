"""A package for each model family, with its config, arithmetic, tensor map and inference."""
