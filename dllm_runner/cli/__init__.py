"""The dllm-eval command line. Modules here import nothing slow until their command runs."""
