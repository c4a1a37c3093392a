"""Text to tokens and back: the tokenizer, chat templates, grammars and tool calls."""
