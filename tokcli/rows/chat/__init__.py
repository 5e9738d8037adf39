"""Conversations to text, ids and labels."""
