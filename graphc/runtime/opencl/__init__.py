"""Running Programs through OpenCL. Only `devices` and `pairs` can be imported without PyOpenCL."""
