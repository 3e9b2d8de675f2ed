"""The touch and vision towers, and the masked autoencoder's decoder."""
