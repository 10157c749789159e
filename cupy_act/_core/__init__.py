"""Descriptions of arrays, calls and plans. Imports nothing else of the package."""
