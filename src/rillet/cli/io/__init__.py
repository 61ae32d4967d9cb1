"""Arrays, audio and pipes, in and out."""
