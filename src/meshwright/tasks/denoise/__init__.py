"""Imagen: a cascade of diffusion models, from text to images."""
