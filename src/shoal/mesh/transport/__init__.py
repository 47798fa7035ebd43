"""Messages between ranks, and the connections and shared memory that carry them."""
