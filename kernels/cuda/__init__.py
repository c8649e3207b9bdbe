"""Kernels for NVIDIA GPUs: Triton, with cuBLAS and flash-attn where they may be used."""
