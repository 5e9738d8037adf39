"""The report of `inspect`, laid out once and drawn in a terminal or as a page."""
