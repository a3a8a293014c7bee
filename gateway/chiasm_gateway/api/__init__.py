"""The protocols that clients speak. Each parses into `generation.request.Request`."""
