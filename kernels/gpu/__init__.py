"""The ops as Triton kernels. Each kernel has a small launcher beside it; `ops` joins them into a back end."""
