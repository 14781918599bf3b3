"""Keeping dynamic sizes general in a trace."""
