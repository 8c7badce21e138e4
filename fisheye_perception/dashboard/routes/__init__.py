"""The routes of the dashboard's features: one Flask blueprint per module."""
