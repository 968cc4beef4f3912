"""Files that released code wrote, and what that code made of them.

If a test here fails, mend the code, not the data. `v1/` and `layouts.json` are from the first
release, and `later/` from the second. `make.py` wrote them all.
"""
