"""Guided decoding: grammars for JSON schemas and tool calls."""
