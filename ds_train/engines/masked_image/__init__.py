"""Class-conditional image generation, scale by scale, with masked refinement."""
