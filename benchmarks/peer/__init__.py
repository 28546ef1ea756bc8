"""The local engine beside llama.cpp and `transformers`. `make bench` builds and runs all."""
