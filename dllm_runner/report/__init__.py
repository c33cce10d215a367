"""Run folders in; tables, comparisons and pages out."""
