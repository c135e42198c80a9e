"""Readers of text files and tables, in the formats and encodings in which people save them."""
