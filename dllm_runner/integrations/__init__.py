"""Other frameworks' calls, turned into ours. Each module needs its own framework, and none of the others."""
