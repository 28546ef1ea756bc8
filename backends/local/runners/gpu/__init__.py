"""The engine on a CUDA GPU: finding one, model state in its memory, and passes replayed as graphs.

`hardware` and `device` load no torch, so that a stored reply is served without it.
"""
