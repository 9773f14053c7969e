"""AWQ, GPTQ, fp8, FP4 and compressed-tensors checkpoints, presented as plain ones."""
