"""The templates as workgroup schedules, written once for every GPU."""
