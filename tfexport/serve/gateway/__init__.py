"""This is OpenAI's API in front of exports. It only translates: the models run elsewhere."""
