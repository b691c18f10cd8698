"""The `intarsia` command."""
