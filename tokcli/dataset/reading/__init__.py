"""These modules find files of ids and read them in blocks."""
