"""Graph capture and replay on a CPU, with the rules of a CUDA graph."""
