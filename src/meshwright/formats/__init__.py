"""Other projects' weights and configs, in and out."""
