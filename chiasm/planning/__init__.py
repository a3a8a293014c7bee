"""Decides which device holds what: placement, sharding and the memory plan. Needs no torch."""
