"""Finds a field's value among a document's own words."""
