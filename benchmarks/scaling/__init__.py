"""What Redis and a gateway cost, and what that means for a fleet."""
