"""DOCX, PPTX, XLSX and HTML, read by Docling's readers in a confined process."""
