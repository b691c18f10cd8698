"""How well `intarsia batch --schema` reads invoices and other forms."""
