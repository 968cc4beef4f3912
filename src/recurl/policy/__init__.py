"""Acting: the policy as one module, and the ways in which users call it."""
