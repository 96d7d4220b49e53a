"""Running an image-to-image op on tiles of a large image."""
