"""The fast path on NVIDIA GPUs. Only this package imports Triton."""
