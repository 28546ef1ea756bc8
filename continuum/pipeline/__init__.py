"""The way of one step, from a caller's arguments through the tiers to a backend and back."""
