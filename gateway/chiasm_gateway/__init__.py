"""The gateway: OpenAI-style HTTP in front of the LLM service. Needs no torch."""
