"""Certificates, tokens and invites."""
