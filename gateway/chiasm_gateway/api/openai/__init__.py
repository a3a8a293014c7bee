"""The dialects of OpenAI's API: chat completions, text completions and responses."""
