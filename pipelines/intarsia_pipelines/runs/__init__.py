"""What all jobs share: the journal, feeding a fleet, and resuming."""
