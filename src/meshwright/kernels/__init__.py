"""Attention, products and convolutions. Only this package chooses code by platform."""
