"""K3's chat format: conversations in, prompts and grammars out, and replies parsed back."""
