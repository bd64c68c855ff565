"""VATT, which embeds video, audio and text."""
