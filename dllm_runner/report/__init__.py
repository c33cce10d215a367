"""Shows results to people: console lines, tables, plots and pages."""
