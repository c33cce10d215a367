"""What happens to a reply after generation: extraction, the sandbox and the judge."""
