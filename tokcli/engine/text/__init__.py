"""Unicode tables, the byte alphabet and patterns."""
