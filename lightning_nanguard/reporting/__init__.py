"""Who gets told: the console, loggers and files."""
