"""The program that draws one PDF. It starts for each, so it imports nothing but PDFium."""
