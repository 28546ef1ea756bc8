"""GGUF files, as llama.cpp's converter and Ollama write them."""
