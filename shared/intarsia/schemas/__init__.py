"""All that reads or rewrites a JSON Schema."""
