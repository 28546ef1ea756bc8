"""The GPU path, checked and timed on one card: python -m benchmarks.gpu"""
