"""A model in parts: on the NUMA nodes and on one or more torch devices."""
