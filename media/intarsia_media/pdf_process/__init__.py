"""The program that draws and reads PDFs. It starts often, so it imports little but PDFium."""
