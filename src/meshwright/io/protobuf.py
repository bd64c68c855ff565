"""Protocol buffer messages from a small schema, for TensorFlow's files without TensorFlow."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

ProtoField = descriptor_pb2.FieldDescriptorProto


def message_class(messages: Mapping[str, Sequence[Any]]) -> Any:
    """The class of the first of these messages, which may hold the others."""
    schema = descriptor_pb2.FileDescriptorProto(name="schema.proto", syntax="proto3")
    for name, fields in messages.items():
        schema.message_type.add(name=name, field=fields)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(next(iter(messages))))
