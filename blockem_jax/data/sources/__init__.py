"""Where rows are kept: on one device, over a mesh, or in a stream."""
