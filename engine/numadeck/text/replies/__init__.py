"""What a reply consists of: reasoning, text and tool calls."""
