"""What the Files and Batch APIs keep in the queue Redis."""
