"""Process groups and their collectives, on ZeroMQ, MPI and NCCL."""
