"""The one loop: requests in, batched passes through the model, answers out as they finish."""
