"""These modules lay out inspect's figures as tables and charts, for a terminal or a page."""
