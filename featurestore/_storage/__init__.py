"""Bytes at keys. Nothing here knows what the bytes mean."""
