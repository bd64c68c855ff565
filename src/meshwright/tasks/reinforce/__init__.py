"""Learning from rewards on the model's own replies."""
