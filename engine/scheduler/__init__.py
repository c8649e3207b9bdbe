"""Requests, their queue and each step's plan. Free of torch and clocks, so simulations run it."""
