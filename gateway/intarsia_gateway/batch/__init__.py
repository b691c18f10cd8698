"""Running OpenAI batch files."""
