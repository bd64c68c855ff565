"""The server of a diffusion model."""
