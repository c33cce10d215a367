"""Published samplers, one in each file. They use only the public interface, so each is also an example."""
