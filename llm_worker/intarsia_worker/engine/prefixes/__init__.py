"""Long prefixes are copied to shelves that outlive the worker, and loaded in place of being computed."""
