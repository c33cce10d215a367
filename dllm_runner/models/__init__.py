"""From a checkpoint and an adaptor to a denoiser and a tokenizer."""
