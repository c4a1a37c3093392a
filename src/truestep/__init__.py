"""truestep: fast inference that gives the same bits every time."""
