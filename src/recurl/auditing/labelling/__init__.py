"""Labels each recurrent row with the steps that it may be, and with where its state came from.

All guessing is done here, and doubt is recorded as such. The result is a `StateTable`.
"""
