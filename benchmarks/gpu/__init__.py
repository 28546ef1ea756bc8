"""The GPU path, checked and timed on one GPU: python -m benchmarks.gpu"""
