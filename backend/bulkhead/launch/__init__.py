"""Running a real tritonserver with Bulkhead inside."""

from bulkhead.launch.installation import Installation, find_tritonserver
from bulkhead.launch.layout import install_backend, write_model
from bulkhead.launch.server import Server

__all__ = ["Installation", "Server", "find_tritonserver", "install_backend", "write_model"]
