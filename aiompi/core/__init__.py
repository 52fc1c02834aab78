"""Matching, protocols and progress: everything between a communicator and a transport."""
