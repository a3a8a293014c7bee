"""The gateway's side of the LLM service: its client, and its health."""
