"""A machine in software emulation, with no network, for a host that has no container engine."""
