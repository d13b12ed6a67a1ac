"""The model, its paged KV cache, the kernels and the sampler."""
