"""Forming a process group: launching ranks, discovery and rendezvous."""
