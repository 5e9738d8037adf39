"""These algorithms learn a vocabulary from word counts."""
