"""Any other causal model that `transformers` loads, with its state in the same pool and store."""
