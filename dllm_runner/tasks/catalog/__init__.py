"""Lists, selects, checks and copies task files, without loading their data."""
