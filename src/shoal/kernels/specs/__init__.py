"""What each kernel computes, as plain data that every device's schedule reads."""
