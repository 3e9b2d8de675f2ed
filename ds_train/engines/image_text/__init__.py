"""Image-text alignment, as in CLIP and SigLIP, for any dual encoder of transformers."""
