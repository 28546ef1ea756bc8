"""SQLite and PostgreSQL: connections, locks, opening, and what goes wrong with them."""
