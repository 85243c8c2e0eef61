"""CUDA functions for the instructions that TVM has no intrinsics for. `intrinsics.load` registers them as such."""
