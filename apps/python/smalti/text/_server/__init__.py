"""OpenAI's API over the models, and what guards it."""
