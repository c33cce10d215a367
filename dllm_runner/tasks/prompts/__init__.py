"""Documents to requests: what the model sees."""
