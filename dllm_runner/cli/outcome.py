"""How a command says that it ended."""

EXIT_STATUS = {"complete": 0, "failed": 1, "refused": 2, "stopped": 130}
