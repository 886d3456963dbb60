"""Exporting a release as a client and a server, and running the server."""
