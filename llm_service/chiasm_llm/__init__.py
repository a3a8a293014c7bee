"""The LLM service: a front process for gRPC, and one process per tensor-parallel rank."""
