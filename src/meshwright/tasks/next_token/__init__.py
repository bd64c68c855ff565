"""Language modelling: next-token prediction with the decoder."""
