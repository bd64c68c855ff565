"""Pretrained vision transformers: ViT and DINOv2; with a text tower CLIP and SigLIP; and for video X-CLIP."""
