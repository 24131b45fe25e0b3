"""The Stage base class, and the services that a build uses."""
