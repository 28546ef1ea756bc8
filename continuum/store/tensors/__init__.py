"""Model state in segments, and the places that keep them."""
