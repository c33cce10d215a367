"""An import path that released copies of the plugin's main.py name."""
