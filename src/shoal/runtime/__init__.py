"""Runs compiled graphs: checks their inputs, holds their params and state, and executes host ops."""
