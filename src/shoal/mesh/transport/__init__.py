"""The wire messages between ranks, and the addresses, keys and connections that carry them."""
