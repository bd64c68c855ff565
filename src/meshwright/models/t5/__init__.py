"""T5's encoder, which reads Imagen's prompts."""
