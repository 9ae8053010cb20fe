"""The tool calls of one reply, from their check to their results."""
