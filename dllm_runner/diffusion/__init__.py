"""The maths on token ids. A stepper serves one request: it yields queries and is sent their readings."""
