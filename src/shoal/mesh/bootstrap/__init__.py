"""Forming a process group: launching local ranks, discovering the coordinator, and the rendezvous."""
