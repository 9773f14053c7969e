"""The C++ executor for CPUs."""
