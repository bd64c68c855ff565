"""Holds a reply to a schema, a pattern, a choice or a tool's parameters, through llguidance."""
