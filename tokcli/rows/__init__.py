"""Documents to finished tables."""
