"""An import path that released task files name."""
