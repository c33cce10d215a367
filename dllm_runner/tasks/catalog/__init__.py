"""Which tasks there are, and what their files say."""
