"""The folder that `continuum exec` puts first on PYTHONPATH, for its `sitecustomize`."""
