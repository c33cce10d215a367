"""Published samplers, one a file. They use the public interface alone, so each is an example too."""
