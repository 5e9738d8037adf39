"""Ids to and from text and binary files."""
