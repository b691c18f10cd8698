"""Finding pictures in a folder: by words, by an example, or as copies of each other."""
