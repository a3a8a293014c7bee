"""Stubs generated from protos/chiasm/v1 by `make stubs`."""
