"""The readers that a worker process loads. Each module has a `Reader`, made from a file's bytes."""
