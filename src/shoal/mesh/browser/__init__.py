"""Browser tabs as ranks of a mesh.

A tab is a WebAssembly device behind a WebSocket, and a proxy node in the coordinator's process represents it.
"""
