"""Stand-ins for other libraries' tokenizers. Only these modules import those libraries, and only when they are used."""
