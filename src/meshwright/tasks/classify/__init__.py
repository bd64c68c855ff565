"""The recipe for image classifiers."""
