"""Prints all that users may rely on, as the outline that surface.txt keeps. `make api` rewrites that file."""

import argparse
import contextlib
import io
import json
import re
import tempfile
import urllib.request
from pathlib import Path

from google.protobuf import descriptor_pb2
from prometheus_client.parser import text_string_to_metric_families

import pserver
from pserver import cli
from pserver_proto import shard_pb2
from tests.api import names
from tests.support import free_address, plain_table

ROOT = Path(__file__).parents[2]
INDENT = "    "
HEADER = """\
# What pserver promises to keep. `make api` writes this file: lines may be added, but not changed or removed.
# A number before an argument is its position. A default of ... means that leaving it out has its own meaning.
"""


def commands(parser):
    """The parser's own command and all those under it."""
    facts, found, position = {}, {}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                found |= commands(child)
        elif action.help != argparse.SUPPRESS and action.dest != "help":
            position += not action.option_strings
            for name in action.option_strings or [f"argument {position}"]:
                facts[name + _value(action)] = {f"may be {choice}": {} for choice in action.choices or ()}
    return {parser.prog: dict(sorted(facts.items()))} | dict(sorted(found.items()))


def _value(action):
    if action.nargs == 0:
        return ""
    shape = (" VALUE" if action.option_strings else "") + ("" if action.nargs in (None, "?") else " ...")
    # A default that is filled in after parsing is known from the help alone.
    stated = re.search(r"\(default: ([^ %]+)\)", action.help or "")
    default = stated[1] if stated and action.default is None else action.default
    required = action.required and action.nargs != argparse.REMAINDER  # Pythons disagree about that.
    return shape + (", required" if required else "" if default is None else f" = {default}")


def variables(serve_flags):
    sources = [
        path for root in ("pserver", "trainer", "kernels", "proto") for path in (ROOT / root).rglob("*.py")
    ]
    quoted = r'"(PSERVER_[A-Z_]+|LOCAL_RANK|RANK|WORLD_SIZE)"'
    found = {name for path in sources for name in re.findall(quoted, path.read_text(encoding="utf-8"))}
    found |= {"PSERVER_" + flag.split()[0][2:].replace("-", "_").upper() for flag in serve_flags}
    return {name: {} for name in sorted(found)}


def reports():
    """The metrics and the status of a real shard, once it has had a table, a step and a refusal."""
    address = free_address()
    with (
        tempfile.TemporaryDirectory() as rows,
        pserver.LocalCluster(1, serve_args=[f"--metrics={address}", f"--disk-dir={rows}"]) as cluster,
        pserver.connect(cluster.addresses, mode="sync", rank=0, world_size=1) as client,
        contextlib.redirect_stdout(io.StringIO()) as status,
    ):
        plain_table(client, tier="disk").push([0], [[1]])
        with contextlib.suppress(pserver.TableNotFound):
            client.table("missing")
        with contextlib.suppress(pserver.StepRefused):
            client.table("t").push([0], [[float("nan")]])
        cli.main(["status", "--json", "--addresses", *cluster.addresses])
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{address}/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
    metrics = {
        f"{family.type} {family.name}{'_total' * (family.type == 'counter')}": {
            f"by {label}": {} for label in sorted(family.samples[0].labels) if label != "le"
        }
        for family in sorted(families, key=lambda family: family.name)
        if family.name.startswith("pserver_")
    }
    return {"Metrics": metrics, "Keys of pserver status --json": _keys(json.loads(status.getvalue()))}


def _keys(value):
    if isinstance(value, list) and value:
        return _keys(value[0])
    return {key: _keys(value[key]) for key in sorted(value)} if isinstance(value, dict) else {}


def wire():
    file = descriptor_pb2.FileDescriptorProto.FromString(shard_pb2.DESCRIPTOR.serialized_pb)
    services = {
        f"service {file.package}.{service.name}": {
            f"rpc {call.name}({'stream ' * call.client_streaming}{_short(call.input_type)}) "
            f"returns ({'stream ' * call.server_streaming}{_short(call.output_type)})": {}
            for call in service.method
        }
        for service in file.service
    }
    return services | _types(file.message_type, file.enum_type)


def _types(messages, enums):
    found = {f"enum {enum.name}": {f"{v.number}: {v.name}": {} for v in enum.value} for enum in enums}
    for message in messages:
        fields = {
            _field(message, field): {} for field in sorted(message.field, key=lambda field: field.number)
        }
        found[f"message {message.name}"] = fields | _types(message.nested_type, message.enum_type)
    return dict(sorted(found.items()))


def _field(message, field):
    kind = _short(field.type_name) or field.Type.Name(field.type).removeprefix("TYPE_").lower()
    label = "optional " if field.proto3_optional else "repeated " * (field.label == field.LABEL_REPEATED)
    in_oneof = field.HasField("oneof_index") and not field.proto3_optional
    group = f", one of {message.oneof_decl[field.oneof_index].name}" if in_oneof else ""
    return f"{field.number}: {label}{kind} {field.name}{group}"


def _short(type_name):
    return type_name.removeprefix(f".{shard_pb2.DESCRIPTOR.package}.")


def outline(tree, depth=0):
    return "".join(
        "\n" * (depth == 0) + f"{INDENT * depth}{line}\n" + outline(below, depth + 1)
        for line, below in tree.items()
    )


if __name__ == "__main__":
    flags = commands(cli.build_parser())
    sections = {
        "Commands": flags,
        "Environment": variables(flags["pserver serve"]),
        **reports(),
        "Wire": wire(),
    }
    print(HEADER + outline({"Python": names.describe(), **sections}), end="")
