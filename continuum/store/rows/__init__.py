"""The tables' rows, a file for each kind, and the budget over them."""
