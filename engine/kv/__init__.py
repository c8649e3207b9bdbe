"""The KV cache's bookkeeping, behind `KVCacheManager`. Free of torch and of any clock."""
