"""Finds the function that a call names."""

from .catalogue import CATALOGUE, Function


def function_of(key: str) -> Function:
    return CATALOGUE[key]
