"""Makes steps of the calls of a provider's own client, by standing in as its HTTP transport."""
