"""Tokens a second on real prompts, where drafts can be right."""
