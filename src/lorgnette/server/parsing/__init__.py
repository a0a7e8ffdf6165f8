"""Takes an answer apart, as it is written, into reasoning, content and tool calls."""
