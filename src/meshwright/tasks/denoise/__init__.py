"""Diffusion: a U-Net learns to take the noise out of images."""
