"""Scores for a model's replies, to train on and to evaluate by."""
