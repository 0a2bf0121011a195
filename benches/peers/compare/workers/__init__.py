"""The peers that have a Python interface. Each runs in a process of its own."""
