"""`intarsia convert` as a service."""
