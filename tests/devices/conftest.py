import importlib.util

# Triton exists only for Linux.
_NEED_TRITON = ["test_kernels.py", "test_kernel_launches.py", "test_kernel_sparse.py"]
collect_ignore = [] if importlib.util.find_spec("triton") else _NEED_TRITON
