"""The inner loops, each in Python and in C++, and the choice between the two."""
