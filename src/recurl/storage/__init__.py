"""Files that survive a crash and run no code. `files` and `locks` need no torch."""
