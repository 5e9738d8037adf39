"""Word counts are what every training algorithm learns from."""
