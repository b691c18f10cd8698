"""What a model reads: the hard parts of a page, or whole pages. Its answers are checked against the words."""
