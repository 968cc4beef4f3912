"""Envs of other libraries in Gymnasium's terms. None of those libraries is imported here."""
