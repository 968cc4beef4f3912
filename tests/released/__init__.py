"""What commit 0bc6e82 released, pinned through its public behaviour alone.

If a test here fails, mend the code, not the data. `algorithms/` holds that commit's algorithm
files, verbatim, as a user would have copied them. `make.py` wrote `v1/` and the JSON files.
"""
