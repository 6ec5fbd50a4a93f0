"""genbench's own CPU kernels, in C++, and the Python that builds and calls them."""
