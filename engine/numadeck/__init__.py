"""Run language models quantized and split across NUMA nodes."""
