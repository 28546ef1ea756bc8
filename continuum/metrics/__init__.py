"""Totals of what was reused, observers, and explanations of what was not."""
