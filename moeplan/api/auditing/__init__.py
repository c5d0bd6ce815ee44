"""`audit`: from what is running to what to change."""
