"""From the journal's readings to files. Each format takes a page at a time, and keeps none."""
