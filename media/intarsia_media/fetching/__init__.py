"""From a URL to a file, under the address policy."""
