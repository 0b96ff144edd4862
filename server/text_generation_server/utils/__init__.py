"""Errors for people, logging and progress, which every package uses."""
