"""SigLIP, and SigLIP 2 at a fixed size."""
