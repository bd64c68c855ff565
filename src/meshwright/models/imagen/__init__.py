"""Imagen, a cascade of text-to-image diffusion models."""
