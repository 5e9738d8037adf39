"""Each module reads one input format: it finds where blocks end, and parses a block into documents."""
