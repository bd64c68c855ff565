"""The server of a model of images or clips."""
