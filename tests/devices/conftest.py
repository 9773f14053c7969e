import importlib.util

# Triton exists only for Linux.
collect_ignore = (
    [] if importlib.util.find_spec("triton") else ["test_kernels.py", "test_kernel_sparse.py"]
)
