"""JSON as the HTTP APIs take and give it, with no server: `intarsia batch` reads it too."""
