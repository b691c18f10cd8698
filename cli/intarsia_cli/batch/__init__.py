"""`intarsia batch`: many images in, a table out."""
