"""The cache of a model with recurrent or sliding-window layers. docs/hybrid.md describes it."""
