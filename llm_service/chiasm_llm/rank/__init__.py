"""A rank process: its slice of the decoder and, on rank 0, the engine loop."""
