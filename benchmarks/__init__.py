"""Speed, as ratios within one run. README.md in this folder has the figures."""
