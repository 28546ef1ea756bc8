"""Where a model's config, tokenizer and weights come from."""
