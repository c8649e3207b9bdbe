"""CPU kernels in Numba, with explicit vectors.

Every sum runs in an order that only the model's sizes and a token's position decide. Batch size,
chunk boundaries, block size, block placement and thread count therefore cannot change a result.
"""
