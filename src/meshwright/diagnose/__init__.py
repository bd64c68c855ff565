"""Says why an accelerator stack fails, from its log or its environment. Nothing here imports JAX."""
