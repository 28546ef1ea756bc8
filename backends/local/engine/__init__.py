"""The loop that schedules sequences, runs them and samples their tokens."""
