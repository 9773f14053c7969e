"""What the machine offers: topology, limits and devices."""
