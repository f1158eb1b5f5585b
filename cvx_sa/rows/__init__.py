"""Where rows live, and how a pass reads them."""
