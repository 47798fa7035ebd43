"""The kernel language: expressions, statements, tensor layouts and its maths library."""
