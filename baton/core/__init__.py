"""Settings, requests, steps and errors: the words that every other package shares."""
