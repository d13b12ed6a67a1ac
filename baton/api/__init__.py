"""HTTP and text: OpenAI's schema, chat templates, tokenising, detokenising and stops."""
