"""VATT: pretraining on video, sound and text, and classifying clips."""
