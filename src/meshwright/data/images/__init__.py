"""Images with labels: finding, checking, decoding and augmenting them. Needs Pillow."""
