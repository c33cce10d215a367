"""The same engine on several devices and machines."""
