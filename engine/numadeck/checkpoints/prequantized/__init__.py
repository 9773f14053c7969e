"""AWQ, GPTQ, fp8 and compressed-tensors checkpoints, presented as plain ones."""
