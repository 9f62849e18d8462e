"""Middleware for other packages. Each module imports only the package that it is for."""
