"""How each family of chat models writes its reasoning and its tool calls, and reading those out of a reply."""
