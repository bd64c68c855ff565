"""OpenAI's HTTP API over the engine, and a playground."""
