"""The process that decodes one video."""
