"""Text for language models: examples, the token cache and packed sequences."""
