"""`warmkv doctor`: checks and timings of one machine. It needs no Ray cluster and no download."""
