"""`ds-train plan`: what a recipe will need, found without a GPU and without allocating its model."""
