"""Does the kernel give the same bytes for the same inputs?"""
