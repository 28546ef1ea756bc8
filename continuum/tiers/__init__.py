"""The tiers that hold whole replies, and the layer tier behind the model state in memory."""
