"""The jobs that users ask for. This is the only package that joins the others."""
