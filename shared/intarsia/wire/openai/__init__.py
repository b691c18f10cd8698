"""OpenAI's chat requests, completions, errors and batch files."""
