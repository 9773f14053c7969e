"""numadeck beside llama.cpp and ik_llama.cpp. Run it with `python -m benchmarks.peers`."""
