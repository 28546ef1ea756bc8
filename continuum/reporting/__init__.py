"""Reads request logs, traces and stores, and reports on them."""
