"""Overloads a server for minutes on end, and checks every reply."""
