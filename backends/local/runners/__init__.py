"""What turns a step's chunks into logits: the kernels, a GPU, or `transformers`."""
