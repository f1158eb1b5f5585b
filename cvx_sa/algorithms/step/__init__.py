"""One step of any algorithm: the small part and local models of the terms, as a program for the core."""
