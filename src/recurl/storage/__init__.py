"""Files that survive a crash and run no code. Only `trees` imports torch."""
