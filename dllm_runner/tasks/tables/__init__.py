"""Reads a user's own table of questions, such as a CSV file or a workbook, as a task."""
