"""Seeded requests for a shard's core: mostly what a client could send next, with fields pushed to extremes."""

import random

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from pserver_proto import shard_pb2 as pb
from pserver_proto.tables.placement import Placement
from pserver_proto.wire.payload import EMPTY, encode_records

NAMES = ["a", "b", "c"]
INTEGERS = [
    0,
    1,
    2,
    7,
    2**24,
    2**31 - 1,
    2**32 - 1,
    2**40,
    2**62 - 1,
    2**62,
    2**63 - 1,
    2**63,
    2**64 - 2,
    2**64 - 1,
]
NUMBERS = [0.0, -1.0, 1.0, 1e-45, 1e-30, 1e14, 1e19, 3e38, 1e308, float("inf"), float("nan")]
NUMBERS += [6e-8, 65504.0, -65520.0, 3.39e38]  # At the ends of float16 and bfloat16.
TEXTS = ["", *NAMES, "\0", "é" * 200, "x" * 201, "x" * 100_000, "float64", "hash", "Adam", "sum"]
TEXTS += ["float16", "bfloat16", "disk", "memory", "RowwiseAdam"]
OPTIMIZERS = [
    {"kind": "SGD", "numbers": {"lr": 1, "momentum": 0.5, "decay": 0.1}},
    {"kind": "Adagrad", "numbers": {"lr": 1, "eps": 1e-8}},
    {"kind": "RowwiseAdagrad", "numbers": {"lr": 1}},
    {"kind": "Adam", "numbers": {"lr": 1, "beta1": 0.9, "beta2": 0.99}},
    {"kind": "RowwiseAdam", "numbers": {"lr": 1, "beta1": 0.9, "beta2": 0.99}},
    {"kind": "RowwiseAdam", "numbers": {"lr": 1, "beta1": 0, "beta2": 0}},
    {"kind": "FTRL", "numbers": {"lr": 1, "l1": 0.1}},
]
WEIGHTS = {
    **dict.fromkeys(["describe", "scan", "poll", "forget", "probe_disk", "pin", "bind", "drop_table"], 1),
    **dict.fromkeys(["retire", "withdraw", "begin_load", "inspect"], 2),
    **dict.fromkeys(["register", "end_load", "create_table", "join", "restore", "pull"], 4),
    **dict.fromkeys(["write", "commit"], 8),
    "part": 16,
    **dict.fromkeys(["freeze", "read_view", "rank_view", "close_view"], 1),
}
WEIGHTS_FOR_VIEWS = WEIGHTS | {"freeze": 16, "read_view": 60, "close_view": 3, "write": 50, "create_table": 8}
WEIGHTS_FOR_RANKINGS = WEIGHTS_FOR_VIEWS | {"read_view": 10, "rank_view": 60}
WEIGHTS_FOR_MOVES = WEIGHTS | {"move": 12, "carry_tables": 10, "carry": 24}


def wrapped(count):
    return count % 2**64


def piece_wanted(request):
    return request.rank_view if request.HasField("rank_view") else request.read_view


class Fuzzer:
    """It looks at the core, so that most requests get past the first checks. Some are copies of earlier ones."""

    def __init__(self, seed, weights=WEIGHTS):
        self.weights = weights
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.sent = []
        self.next_pieces = {}  # By the key of each view that has not been read to its end.
        self.widths = {}  # Of each view's tables, in components.
        self.moments = {name: [pb.Moment()] for name in NAMES}

    def hear(self, request, reply):
        if reply.view.key:
            self.next_pieces[reply.view.key] = 1
            for name, table in reply.view.tables.items():
                self.moments.setdefault(name, []).append(table.moment)
            self.widths[reply.view.key] = [
                table.spec.dim << ("complex" in table.spec.dtype)
                for table in reply.info.tables
                if table.spec.name in reply.view.tables and table.spec.dim < 100
            ]
        elif (key := (wanted := piece_wanted(request)).key) in self.next_pieces:
            if request.HasField("rank_view") and reply.failure.code == pb.Failure.INVALID:
                return
            self.next_pieces[key] = max(self.next_pieces[key], wanted.piece + 1)
            if reply.piece.last or reply.HasField("failure"):
                del self.next_pieces[key]

    def next(self, core):
        if self.sent and self.random.random() < 0.1:
            data, payload = self.random.choice(self.sent)
            return pb.Request.FromString(data), payload
        (name,) = self.random.choices(list(self.weights), list(self.weights.values()))
        self.core, self.job, self.payload = core, core.rounds.job, EMPTY
        request = pb.Request(**{name: getattr(self, name)()}, brief=self.random.random() < 0.5)
        # With `despite_move`, a request ends an arrival, and so the chance of a carry.
        chance = 0.2 if core.move.record.stage == pb.Move.ARRIVING else 0.9
        if core.move.is_closed and self.random.random() < chance:
            request.despite_move = core.move.record.number
        while self.random.random() < 0.3:
            self.distort(getattr(request, name) if self.random.random() < 0.95 else request)
        self.sent.append((request.SerializeToString(), self.payload))
        return pb.Request.FromString(self.sent[-1][0]), self.payload

    def distort(self, message):
        """Set one field, at any depth, to an extreme of its type."""
        field = self.random.choice(message.DESCRIPTOR.fields)
        present = getattr(message, field.name)
        if field.name == "since":
            self.distort(present[self.random.choice([*sorted(present), *TEXTS[:5]])])
        elif field.name == "torn":
            self.distort(present[self.random.choice(INTEGERS)])
        elif field.name == "counters":
            present[self.random.choice(NAMES)] = self.extreme(field.message_type.fields_by_name["value"])
        elif field.name == "writers" and not hasattr(present, "append"):
            present[self.random.choice(INTEGERS)] = self.random.choice(INTEGERS)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            present[self.random.choice([*present, "lr", "decay", "betas"])] = self.random.choice(NUMBERS)
        elif hasattr(present, "append"):
            if present and self.random.random() < 0.3:
                present.extend([present[0]]) if self.random.random() < 0.5 else present.pop()
            elif field.message_type:
                self.distort(self.random.choice(present) if present else present.add())
            else:
                present.append(self.extreme(field))
        elif field.message_type:
            self.distort(present)
        elif field.name != "payload":
            setattr(message, field.name, self.extreme(field))

    def extreme(self, field):
        choices = {
            FieldDescriptor.CPPTYPE_UINT64: INTEGERS,
            FieldDescriptor.CPPTYPE_UINT32: [number for number in INTEGERS if number < 2**32],
            FieldDescriptor.CPPTYPE_ENUM: [0, 1, 2, 3, 4, 77],
            FieldDescriptor.CPPTYPE_DOUBLE: NUMBERS,
            FieldDescriptor.CPPTYPE_FLOAT: NUMBERS[:7],
            FieldDescriptor.CPPTYPE_BOOL: [False, True],
            FieldDescriptor.CPPTYPE_STRING: TEXTS,
        }[field.cpp_type]
        value = self.random.choice(choices)
        return value.encode() if field.type == FieldDescriptor.TYPE_BYTES else value

    def count(self, usual):
        return self.random.choice(INTEGERS) if self.random.random() < 0.1 else wrapped(usual)

    def spec(self, name):
        if (table := self.core.catalog.find(name)) and self.random.random() < 0.8:
            return table.spec.to_message()
        pick = self.random.choice
        return pb.TableSpec(
            name=name,
            height=pick([None, None, 0, 1, 9, 9, 2**63 - 1]),
            dim=pick([1, 2, 3]),
            dtype=pick(["float32", "float64", "complex64"]),
            optimizer=pick(OPTIMIZERS),
            init=pick([{"kind": "Zeros"}, {"kind": "Normal", "numbers": {"std": 1}}]),
            placement=pick(["range", "hash"]),
            admit_after=pick([1, 1, 2, 2**62]),
            expire_after=pick([None, None, 1, 3, 2**62]),
            tag=pick(["", "", "tag"]),
            storage_dtype=pick(["", "", "float16", "bfloat16"]),
            tier=pick(["", "", "disk"]),
        )

    def tables(self):
        """Some of those whose rows are small enough to make up."""
        return [table for table in self.core.catalog if table.spec.dim < 100 and self.random.random() < 0.7]

    def ids(self, table):
        """Mostly this shard's, with repeats."""
        catalog = self.core.catalog
        pool = np.array([*range(9), 2**62, 2**63 - 2, -1, -(2**63)])
        if self.random.random() < 0.95:
            placement = Placement(table.spec, catalog.shards)
            pool = pool[[placement.all_on(catalog.shard, pool[i : i + 1]) for i in range(len(pool))]]
        return self.numbers.choice(pool, self.random.randrange(5) if len(pool) else 0)

    def values(self, shape, dtype):
        values = self.numbers.standard_normal(shape)
        if values.size and self.random.random() < 0.15:
            values.flat[0] = self.random.choice(NUMBERS)
        with np.errstate(over="ignore"):
            return values.astype(dtype)

    def rows(self):
        listed, data = [], b""
        for table in self.tables():
            ids, is_complex = self.ids(table), self.random.random() < 0.2
            places = {"ids_at": len(data), "values_at": len(data) + ids.nbytes}
            shape = {"count": len(ids), "dim": table.spec.dim, "complex": is_complex}
            listed.append(pb.Rows(table=table.spec.name, number=pb.FLOAT64, **places, **shape))
            data += ids.tobytes() + self.values((len(ids), table.spec.dim << is_complex), "f8").tobytes()
        self.payload = np.frombuffer(data, np.uint8)
        return listed

    def assigned_rows(self):
        """About half of the assigns are deletes."""
        listed = self.rows()
        for rows in listed if self.random.random() < 0.5 else ():
            rows.delete, rows.dim = True, 0
        return listed

    def version(self, table):
        """Mostly the table's present one, or one just before or after it."""
        version = table.rows.history.version(table.steps) if table.rows.history else pb.Version()
        writes = version.writes + self.random.choice([0, -1, -1, -2, 1])
        return pb.Version(history=self.count(version.history), writes=self.count(writes) % 2**32)

    def identity(self):
        """A member of the job, if possible one whose part is missing."""
        ranks = range(max(len(self.job.members), 1))
        rank = self.random.choice([rank for rank in ranks if rank not in self.core.rounds.parts] or ranks)
        self.member = self.job.members[rank] if self.job.members else pb.Member()
        return {"run": self.job.run, "round": self.job.round, "rank": rank, "client": self.member.client}

    def next_job(self, size):
        job = pb.Job(run=self.count(self.job.run + 1), step=self.count(0), members=[pb.Member()] * size)
        if (old := self.job).resizing:
            job.MergeFrom(
                pb.Job(trained=old.trained, loading=old.loading, setup=old.setup, recent=old.recent)
            )
        return job

    # One method for each operation.

    def describe(self):
        return pb.Describe(count=self.random.choice(["", *NAMES]))

    def scan(self):
        name, content = self.random.choice(NAMES), self.random.randrange(3)
        return pb.Scan(table=name, content=content, written_only=self.random.random() < 0.3)

    def pull(self):
        listed = self.rows()
        for rows in listed:
            rows.changed_only = self.random.random() < 0.1
            if self.random.random() < 0.8:
                rows.version.CopyFrom(self.version(self.core.catalog.find(rows.table)))
        return pb.Pull(rows=listed)

    def inspect(self):
        return pb.Inspect(rows=next(iter(self.rows()), None), state=self.random.random() < 0.5)

    def freeze(self):
        """Mostly since a recent moment of each table, and sometimes since another table's."""
        flags = {"values_only": 0.3, "track": 0.8, "count": 0.3, "written_only": 0.2}
        freeze = pb.Freeze(
            reader=self.count(self.random.randrange(60)),
            tables=self.random.choices(NAMES, k=self.random.choice([0, 0, 1, 3])),
            **{flag: self.random.random() < chance for flag, chance in flags.items()},
        )
        for name in NAMES if self.random.random() < 0.8 else ():
            moments = self.moments[name if self.random.random() < 0.9 else self.random.choice(NAMES)]
            freeze.since[name].CopyFrom(self.random.choice(moments[-5:]))
            if self.random.random() < 0.1:
                self.distort(freeze.since[name])
        return freeze

    def read_view(self):
        key = self.random.choice([*self.next_pieces] or [0])
        (offset,) = self.random.choices([0, -1, -2, 1], [30, 3, 1, 1])
        return pb.ReadView(key=key, piece=wrapped(self.next_pieces.get(key, 1) + offset))

    def rank_view(self):
        place, count = self.read_view(), self.random.randint(1, 3)
        width = self.random.choice(self.widths.get(place.key) or [1])
        queries = self.values((count, width), "f8")
        floors = self.values(count, "f8") if self.random.random() < 0.3 else np.full(count, -np.inf)
        self.payload = np.frombuffer(queries.tobytes() + floors.tobytes(), np.uint8)
        shape = {"k": self.count(self.random.randint(1, 3)), "count": count, "width": width}
        return pb.RankView(key=place.key, piece=place.piece, floors_at=queries.nbytes, **shape)

    def close_view(self):
        return pb.CloseView(reader=self.count(self.random.randrange(60)))

    def poll(self):
        return pb.Poll(**self.identity())

    def register(self):
        return pb.Register(writer=self.random.randrange(2))

    def forget(self):
        return pb.Forget(writers=[self.random.randrange(2)])

    def write(self):
        writer, chance = self.random.randrange(2), self.random.random()
        number = self.count(self.core.writers.numbers().get(writer, 0) + self.random.randint(1, 30))
        rows = self.assigned_rows() if chance < 0.3 else self.rows()
        for each in rows:
            each.counted = number % 3 == 0
        return pb.Write(writer=writer, number=number, rows=rows, assign=chance < 0.3, check_only=chance > 0.9)

    def pin(self):
        return pb.Pin(lease=self.random.randint(1, 99), seconds=self.random.randrange(2))

    def bind(self):
        cluster = [self.random.randint(1, 3) for _ in range(self.core.catalog.shards)]
        cluster[self.core.catalog.shard] = self.core.lineage
        return pb.Bind(cluster=cluster, reset=self.random.random() < 0.2, replaces=self.core.cluster)

    def create_table(self):
        return pb.CreateTable(spec=self.spec(self.random.choice(NAMES)))

    def drop_table(self):
        return pb.DropTable(name=self.random.choice(NAMES))

    def retire(self):
        return pb.Retire(run=self.count(self.job.run), resizing=self.random.random() < 0.5)

    def join(self):
        job = (
            self.job
            if self.job.members and not self.job.retired
            else self.next_job(self.random.randint(1, 2))
        )
        rank = self.random.randrange(len(job.members))
        fence = self.count(job.members[rank].fence + 2**40)
        return pb.Join(job=job, rank=rank, client=self.random.randint(1, 9), fence=fence)

    def part(self):
        (kind,) = self.random.choices(pb.Part.Kind.values(), [10, 3, 1, 2, 8 if self.job.loading else 1])
        rows = self.assigned_rows() if kind == pb.Part.ASSIGN else self.rows()
        part = pb.Part(**self.identity(), kind=kind, rows=rows, mark=self.random.randint(1, 2))
        part.attempt = self.count(self.member.fence + 1)
        if kind == pb.Part.LOADED:
            part.step = self.count(3)
        return part

    def withdraw(self):
        fields = self.identity()
        return pb.Withdraw(**fields, fence=wrapped(self.member.fence + 2), force=self.random.random() < 0.5)

    def probe_disk(self):
        return pb.ProbeDisk(number=self.count(1))

    def commit(self):
        """As a reply has told of it, which may be by its digest."""
        state = pb.Round()
        self.core.rounds.report(state, brief=self.random.random() < 0.5)
        return state.ready if state.HasField("ready") else state.last

    def begin_load(self):
        tables = [
            pb.TableInfo(spec=self.spec(name), steps=self.count(4), rows=self.count(2))
            for name in self.random.sample(NAMES, self.random.randrange(3))
        ]
        by = {"member": self.poll()} if self.job.loading else {"job": self.next_job(0)}
        return pb.BeginLoad(load=self.count(self.core.load + 1), tables=tables, **by)

    def restore(self):
        loading = [table for table in self.tables() if table.load]
        if not loading:
            return pb.Restore(load=self.core.load, table="a")
        return pb.Restore(load=loading[0].load, table=loading[0].spec.name, records=self.records(loading[0]))

    def records(self, table):
        ids, form = np.unique(self.ids(table)), table.form
        records = {"ids": ids}
        if table.waiting and self.random.random() < 0.4:
            records["counts"] = np.full(len(ids), self.random.choice([1, 1, 1, 0, 2**62 - 1, 2**63 - 1]))
        else:
            records["values"] = self.values((len(ids), form.width), form.dtype)
            if form.storage and self.random.random() < 0.9:
                # Any bits at all, so also those of infinities and NaNs.
                bits = self.numbers.integers(0, 2**16, (len(ids), form.width), np.uint16)
                records["values"] = bits.view(form.stored_dtype)
            if form.state_width and self.random.random() < 0.7:
                records["state"] = abs(self.values((len(ids), form.state_width), form.dtype))
        if table.spec.expire_after and self.random.random() < 0.7:
            records["touched"] = np.full(len(ids), self.random.choice([0, table.steps, 2**63 - 1]))
        message, self.payload = encode_records(records)
        return message

    def end_load(self):
        return pb.EndLoad(load=self.core.load)

    def move(self):
        """An empty shard mostly becomes a new one. An old one seldom leaves, since that is for good."""
        core, present = self.core, self.core.move.record
        following = {
            pb.Move.COPYING: [pb.Move.PAUSED, pb.Move.STAYED],
            pb.Move.PAUSED: [pb.Move.STAYED] * 9 + [pb.Move.LEFT],
            pb.Move.ARRIVING: [pb.Move.NONE] * 9 + [pb.Move.ARRIVED],
        }.get(present.stage)
        if following and self.random.random() < 0.9:
            number, stage = present.number, self.random.choice(following)
        else:
            is_used = list(core.catalog) and present.stage != pb.Move.ARRIVING
            number, stage = self.count(present.number + 1), pb.Move.COPYING if is_used else pb.Move.ARRIVING
        lineages = [core.lineage] * core.catalog.shards
        return pb.Move(
            number=number, stage=stage, sources=lineages, targets=lineages, addresses=["a:1"] * len(lineages)
        )

    def next_carry(self, **load):
        move = self.core.move.record
        return pb.Carry(move=move.number, number=wrapped(move.carried + 1), **load)

    def carry_tables(self):
        names = self.random.sample(NAMES, self.random.choice([1, 2, 3, 3]))
        tables = [
            pb.TableInfo(spec=self.spec(name), steps=self.count(4), rows=self.count(2), moved=True)
            for name in names
        ]
        return self.next_carry(tables=pb.Carry.Tables(tables=tables))

    def carry(self):
        if not (tables := self.tables()) or self.random.random() < 0.15:
            job = self.next_job(0)
            job.round = self.count(3)
            for _ in range(self.random.randrange(3)):
                job.members.add(
                    client=1, fence=self.count(1), holding=self.random.choice([None, pb.Part.LEAVE])
                )
            return self.next_carry(state=pb.Carry.State(job=job, writers={0: self.count(5)}))
        piece = pb.Piece(
            table=tables[0].spec.name, content=self.random.randint(1, 2), removed=self.random.random() < 0.3
        )
        if piece.removed:
            records, self.payload = encode_records({"ids": np.unique(self.ids(tables[0]))})
        else:
            records = self.records(tables[0])
        return self.next_carry(rows=pb.Carry.Rows(piece=piece, records=records))
