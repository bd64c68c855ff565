"""The recipe that fine-tunes CLIP, SigLIP or X-CLIP on a user's own pairs."""
