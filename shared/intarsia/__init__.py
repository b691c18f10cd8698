"""Intarsia: a serving stack for vision-language models."""
