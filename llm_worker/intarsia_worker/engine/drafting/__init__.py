"""Guesses at an answer's next tokens, for one step to check. A wrong guess costs only time."""
