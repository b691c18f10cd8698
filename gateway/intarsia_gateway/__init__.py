"""The HTTP gateway: OpenAI's chat, files and batch routes, jobs, and the playground."""
