"""Importable, as in spconv. Its `HashTable` served spconv's own operators, and is not provided."""
