"""Many files in, a table out."""
