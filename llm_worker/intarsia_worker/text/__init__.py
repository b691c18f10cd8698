"""Between chats and tokens: templates, grammars, and the parts of an answer."""
