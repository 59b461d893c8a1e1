"""Stands for the package of this name, with the documented signatures."""

from cann_ops_transformer.elastic_buffer import ElasticBuffer

__all__ = ["ElasticBuffer"]
