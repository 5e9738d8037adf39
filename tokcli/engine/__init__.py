"""Jobs over many documents: threads, order and progress."""
