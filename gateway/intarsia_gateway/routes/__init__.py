"""HTTP handlers. Each takes the gateway and a request, and returns a response or raises an IntarsiaError."""
