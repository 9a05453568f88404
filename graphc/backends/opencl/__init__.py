"""The OpenCL back end. Its generator needs nothing installed; its device needs a driver and PyOpenCL."""
