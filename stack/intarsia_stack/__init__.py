"""A stack on this machine: its processes, its Redis servers and their supervisor."""
