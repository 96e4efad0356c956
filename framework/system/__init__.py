"""What a process gets from the system: a terminal, signals, locks, memory and disks.

It may import only `errors`.
"""
