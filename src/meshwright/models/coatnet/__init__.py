"""CoAtNet, an image classifier."""
