"""An audit runs in a fork that can change no file, and only its report comes back.

`process` is that fork. `view` gives it copy-on-write files, or else read-only ones. `inherited`
cuts it off from what its parent had open. `block` lets a `with` statement run in it.
"""
