"""Shipped recipes, prompts and policies."""
