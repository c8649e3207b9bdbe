"""Replays a request trace through the real scheduler, pool and fleet rules on a virtual clock."""
