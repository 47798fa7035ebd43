"""The adapters. Each translates one API's requests for the engine or an encoder, and the results back."""
