"""Our engine inside other libraries. Only these modules import those libraries, and only when they are used."""
