"""Between text and tokens: templates, tokenizing, stop strings, reasoning and tool calls."""
