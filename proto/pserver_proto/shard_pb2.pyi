from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Number(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FLOAT32: _ClassVar[Number]
    FLOAT64: _ClassVar[Number]
    FLOAT16: _ClassVar[Number]
    BFLOAT16: _ClassVar[Number]
    INT64: _ClassVar[Number]
FLOAT32: Number
FLOAT64: Number
FLOAT16: Number
BFLOAT16: Number
INT64: Number

class LookupRequest(_message.Message):
    __slots__ = ("table", "ids")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    table: str
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, table: _Optional[str] = ..., ids: _Optional[_Iterable[int]] = ...) -> None: ...

class LookupReply(_message.Message):
    __slots__ = ("rows",)
    class Row(_message.Message):
        __slots__ = ("id", "values")
        ID_FIELD_NUMBER: _ClassVar[int]
        VALUES_FIELD_NUMBER: _ClassVar[int]
        id: int
        values: _containers.RepeatedScalarFieldContainer[float]
        def __init__(self, id: _Optional[int] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...
    ROWS_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.RepeatedCompositeFieldContainer[LookupReply.Row]
    def __init__(self, rows: _Optional[_Iterable[_Union[LookupReply.Row, _Mapping]]] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("payload", "payload_size", "lineage", "commit", "wait_ms", "lease", "want_lane", "in_lane", "large_messages", "want_ticket", "brief", "despite_move", "padding", "describe", "bind", "create_table", "drop_table", "pull", "scan", "register", "write", "forget", "retire", "join", "part", "poll", "withdraw", "pin", "begin_load", "restore", "end_load", "probe_disk", "inspect", "freeze", "read_view", "close_view", "find_file", "save_view", "check_files", "restore_files", "rank_view", "greet", "enlist", "follow", "promote", "pairing", "move", "carry", "carry_tables")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_SIZE_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    WANT_LANE_FIELD_NUMBER: _ClassVar[int]
    IN_LANE_FIELD_NUMBER: _ClassVar[int]
    LARGE_MESSAGES_FIELD_NUMBER: _ClassVar[int]
    WANT_TICKET_FIELD_NUMBER: _ClassVar[int]
    BRIEF_FIELD_NUMBER: _ClassVar[int]
    DESPITE_MOVE_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    DESCRIBE_FIELD_NUMBER: _ClassVar[int]
    BIND_FIELD_NUMBER: _ClassVar[int]
    CREATE_TABLE_FIELD_NUMBER: _ClassVar[int]
    DROP_TABLE_FIELD_NUMBER: _ClassVar[int]
    PULL_FIELD_NUMBER: _ClassVar[int]
    SCAN_FIELD_NUMBER: _ClassVar[int]
    REGISTER_FIELD_NUMBER: _ClassVar[int]
    WRITE_FIELD_NUMBER: _ClassVar[int]
    FORGET_FIELD_NUMBER: _ClassVar[int]
    RETIRE_FIELD_NUMBER: _ClassVar[int]
    JOIN_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    POLL_FIELD_NUMBER: _ClassVar[int]
    WITHDRAW_FIELD_NUMBER: _ClassVar[int]
    PIN_FIELD_NUMBER: _ClassVar[int]
    BEGIN_LOAD_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    END_LOAD_FIELD_NUMBER: _ClassVar[int]
    PROBE_DISK_FIELD_NUMBER: _ClassVar[int]
    INSPECT_FIELD_NUMBER: _ClassVar[int]
    FREEZE_FIELD_NUMBER: _ClassVar[int]
    READ_VIEW_FIELD_NUMBER: _ClassVar[int]
    CLOSE_VIEW_FIELD_NUMBER: _ClassVar[int]
    FIND_FILE_FIELD_NUMBER: _ClassVar[int]
    SAVE_VIEW_FIELD_NUMBER: _ClassVar[int]
    CHECK_FILES_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FILES_FIELD_NUMBER: _ClassVar[int]
    RANK_VIEW_FIELD_NUMBER: _ClassVar[int]
    GREET_FIELD_NUMBER: _ClassVar[int]
    ENLIST_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_FIELD_NUMBER: _ClassVar[int]
    PROMOTE_FIELD_NUMBER: _ClassVar[int]
    PAIRING_FIELD_NUMBER: _ClassVar[int]
    MOVE_FIELD_NUMBER: _ClassVar[int]
    CARRY_FIELD_NUMBER: _ClassVar[int]
    CARRY_TABLES_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    payload_size: int
    lineage: int
    commit: Commit
    wait_ms: int
    lease: int
    want_lane: bool
    in_lane: bool
    large_messages: bool
    want_ticket: bool
    brief: bool
    despite_move: int
    padding: bytes
    describe: Describe
    bind: Bind
    create_table: CreateTable
    drop_table: DropTable
    pull: Pull
    scan: Scan
    register: Register
    write: Write
    forget: Forget
    retire: Retire
    join: Join
    part: Part
    poll: Poll
    withdraw: Withdraw
    pin: Pin
    begin_load: BeginLoad
    restore: Restore
    end_load: EndLoad
    probe_disk: ProbeDisk
    inspect: Inspect
    freeze: Freeze
    read_view: ReadView
    close_view: CloseView
    find_file: FindFile
    save_view: SaveView
    check_files: CheckFiles
    restore_files: RestoreFiles
    rank_view: RankView
    greet: Greet
    enlist: Enlist
    follow: Follow
    promote: Promote
    pairing: Pairing
    move: Move
    carry: Carry
    carry_tables: Carry
    def __init__(self, payload: _Optional[bytes] = ..., payload_size: _Optional[int] = ..., lineage: _Optional[int] = ..., commit: _Optional[_Union[Commit, _Mapping]] = ..., wait_ms: _Optional[int] = ..., lease: _Optional[int] = ..., want_lane: bool = ..., in_lane: bool = ..., large_messages: bool = ..., want_ticket: bool = ..., brief: bool = ..., despite_move: _Optional[int] = ..., padding: _Optional[bytes] = ..., describe: _Optional[_Union[Describe, _Mapping]] = ..., bind: _Optional[_Union[Bind, _Mapping]] = ..., create_table: _Optional[_Union[CreateTable, _Mapping]] = ..., drop_table: _Optional[_Union[DropTable, _Mapping]] = ..., pull: _Optional[_Union[Pull, _Mapping]] = ..., scan: _Optional[_Union[Scan, _Mapping]] = ..., register: _Optional[_Union[Register, _Mapping]] = ..., write: _Optional[_Union[Write, _Mapping]] = ..., forget: _Optional[_Union[Forget, _Mapping]] = ..., retire: _Optional[_Union[Retire, _Mapping]] = ..., join: _Optional[_Union[Join, _Mapping]] = ..., part: _Optional[_Union[Part, _Mapping]] = ..., poll: _Optional[_Union[Poll, _Mapping]] = ..., withdraw: _Optional[_Union[Withdraw, _Mapping]] = ..., pin: _Optional[_Union[Pin, _Mapping]] = ..., begin_load: _Optional[_Union[BeginLoad, _Mapping]] = ..., restore: _Optional[_Union[Restore, _Mapping]] = ..., end_load: _Optional[_Union[EndLoad, _Mapping]] = ..., probe_disk: _Optional[_Union[ProbeDisk, _Mapping]] = ..., inspect: _Optional[_Union[Inspect, _Mapping]] = ..., freeze: _Optional[_Union[Freeze, _Mapping]] = ..., read_view: _Optional[_Union[ReadView, _Mapping]] = ..., close_view: _Optional[_Union[CloseView, _Mapping]] = ..., find_file: _Optional[_Union[FindFile, _Mapping]] = ..., save_view: _Optional[_Union[SaveView, _Mapping]] = ..., check_files: _Optional[_Union[CheckFiles, _Mapping]] = ..., restore_files: _Optional[_Union[RestoreFiles, _Mapping]] = ..., rank_view: _Optional[_Union[RankView, _Mapping]] = ..., greet: _Optional[_Union[Greet, _Mapping]] = ..., enlist: _Optional[_Union[Enlist, _Mapping]] = ..., follow: _Optional[_Union[Follow, _Mapping]] = ..., promote: _Optional[_Union[Promote, _Mapping]] = ..., pairing: _Optional[_Union[Pairing, _Mapping]] = ..., move: _Optional[_Union[Move, _Mapping]] = ..., carry: _Optional[_Union[Carry, _Mapping]] = ..., carry_tables: _Optional[_Union[Carry, _Mapping]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("payload", "payload_size", "failure", "round", "room", "lane", "in_lane", "limit", "ticket", "waited_seconds", "padding", "info", "rows", "records", "cursor", "reserved", "disk_full", "fit", "view", "piece", "saved", "reports", "standing", "snapshot", "batch")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_SIZE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ROOM_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    IN_LANE_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    RESERVED_FIELD_NUMBER: _ClassVar[int]
    DISK_FULL_FIELD_NUMBER: _ClassVar[int]
    FIT_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    STANDING_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    payload_size: int
    failure: Failure
    round: Round
    room: int
    lane: Lane
    in_lane: bool
    limit: int
    ticket: Ticket
    waited_seconds: float
    padding: bytes
    info: ShardInfo
    rows: _containers.RepeatedCompositeFieldContainer[Rows]
    records: Records
    cursor: int
    reserved: int
    disk_full: bool
    fit: Fit
    view: View
    piece: Piece
    saved: _containers.RepeatedCompositeFieldContainer[SavedFile]
    reports: _containers.RepeatedCompositeFieldContainer[FileReport]
    standing: Standing
    snapshot: Snapshot
    batch: Batch
    def __init__(self, payload: _Optional[bytes] = ..., payload_size: _Optional[int] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., round: _Optional[_Union[Round, _Mapping]] = ..., room: _Optional[int] = ..., lane: _Optional[_Union[Lane, _Mapping]] = ..., in_lane: bool = ..., limit: _Optional[int] = ..., ticket: _Optional[_Union[Ticket, _Mapping]] = ..., waited_seconds: _Optional[float] = ..., padding: _Optional[bytes] = ..., info: _Optional[_Union[ShardInfo, _Mapping]] = ..., rows: _Optional[_Iterable[_Union[Rows, _Mapping]]] = ..., records: _Optional[_Union[Records, _Mapping]] = ..., cursor: _Optional[int] = ..., reserved: _Optional[int] = ..., disk_full: bool = ..., fit: _Optional[_Union[Fit, _Mapping]] = ..., view: _Optional[_Union[View, _Mapping]] = ..., piece: _Optional[_Union[Piece, _Mapping]] = ..., saved: _Optional[_Iterable[_Union[SavedFile, _Mapping]]] = ..., reports: _Optional[_Iterable[_Union[FileReport, _Mapping]]] = ..., standing: _Optional[_Union[Standing, _Mapping]] = ..., snapshot: _Optional[_Union[Snapshot, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ...) -> None: ...

class Lane(_message.Message):
    __slots__ = ("pid", "descriptor", "name")
    PID_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTOR_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    pid: int
    descriptor: int
    name: str
    def __init__(self, pid: _Optional[int] = ..., descriptor: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...

class Ticket(_message.Message):
    __slots__ = ("knock", "answer", "local_name", "port")
    KNOCK_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    LOCAL_NAME_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    knock: bytes
    answer: bytes
    local_name: str
    port: int
    def __init__(self, knock: _Optional[bytes] = ..., answer: _Optional[bytes] = ..., local_name: _Optional[str] = ..., port: _Optional[int] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("code", "message", "try_other_copy", "move")
    class Code(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        INTERNAL: _ClassVar[Failure.Code]
        INVALID: _ClassVar[Failure.Code]
        TABLE_NOT_FOUND: _ClassVar[Failure.Code]
        TABLE_CONFLICT: _ClassVar[Failure.Code]
        OUT_OF_SPACE: _ClassVar[Failure.Code]
        BUSY: _ClassVar[Failure.Code]
        CLUSTER_MISMATCH: _ClassVar[Failure.Code]
        JOB_CONFLICT: _ClassVar[Failure.Code]
        WRITER_EXPIRED: _ClassVar[Failure.Code]
        LEASE_LOST: _ClassVar[Failure.Code]
        DENIED: _ClassVar[Failure.Code]
        VIEW_LOST: _ClassVar[Failure.Code]
        CHECKPOINT: _ClassVar[Failure.Code]
        DISK: _ClassVar[Failure.Code]
        NOT_PRIMARY: _ClassVar[Failure.Code]
    INTERNAL: Failure.Code
    INVALID: Failure.Code
    TABLE_NOT_FOUND: Failure.Code
    TABLE_CONFLICT: Failure.Code
    OUT_OF_SPACE: Failure.Code
    BUSY: Failure.Code
    CLUSTER_MISMATCH: Failure.Code
    JOB_CONFLICT: Failure.Code
    WRITER_EXPIRED: Failure.Code
    LEASE_LOST: Failure.Code
    DENIED: Failure.Code
    VIEW_LOST: Failure.Code
    CHECKPOINT: Failure.Code
    DISK: Failure.Code
    NOT_PRIMARY: Failure.Code
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TRY_OTHER_COPY_FIELD_NUMBER: _ClassVar[int]
    MOVE_FIELD_NUMBER: _ClassVar[int]
    code: Failure.Code
    message: str
    try_other_copy: bool
    move: Move
    def __init__(self, code: _Optional[_Union[Failure.Code, str]] = ..., message: _Optional[str] = ..., try_other_copy: bool = ..., move: _Optional[_Union[Move, _Mapping]] = ...) -> None: ...

class TableSpec(_message.Message):
    __slots__ = ("name", "height", "dim", "dtype", "optimizer", "init", "sections", "reduce", "placement", "admit_after", "expire_after", "tag", "storage_dtype", "tier")
    NAME_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    INIT_FIELD_NUMBER: _ClassVar[int]
    SECTIONS_FIELD_NUMBER: _ClassVar[int]
    REDUCE_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    ADMIT_AFTER_FIELD_NUMBER: _ClassVar[int]
    EXPIRE_AFTER_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    STORAGE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    name: str
    height: int
    dim: int
    dtype: str
    optimizer: Setting
    init: Setting
    sections: _containers.RepeatedScalarFieldContainer[int]
    reduce: str
    placement: str
    admit_after: int
    expire_after: int
    tag: str
    storage_dtype: str
    tier: str
    def __init__(self, name: _Optional[str] = ..., height: _Optional[int] = ..., dim: _Optional[int] = ..., dtype: _Optional[str] = ..., optimizer: _Optional[_Union[Setting, _Mapping]] = ..., init: _Optional[_Union[Setting, _Mapping]] = ..., sections: _Optional[_Iterable[int]] = ..., reduce: _Optional[str] = ..., placement: _Optional[str] = ..., admit_after: _Optional[int] = ..., expire_after: _Optional[int] = ..., tag: _Optional[str] = ..., storage_dtype: _Optional[str] = ..., tier: _Optional[str] = ...) -> None: ...

class Setting(_message.Message):
    __slots__ = ("kind", "numbers", "seed")
    class NumbersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    KIND_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    kind: str
    numbers: _containers.ScalarMap[str, float]
    seed: int
    def __init__(self, kind: _Optional[str] = ..., numbers: _Optional[_Mapping[str, float]] = ..., seed: _Optional[int] = ...) -> None: ...

class TableInfo(_message.Message):
    __slots__ = ("spec", "steps", "written", "rows", "bytes", "load", "generation", "waiting", "disk", "moved")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    DISK_FIELD_NUMBER: _ClassVar[int]
    MOVED_FIELD_NUMBER: _ClassVar[int]
    spec: TableSpec
    steps: int
    written: bool
    rows: int
    bytes: int
    load: int
    generation: int
    waiting: int
    disk: DiskUse
    moved: bool
    def __init__(self, spec: _Optional[_Union[TableSpec, _Mapping]] = ..., steps: _Optional[int] = ..., written: bool = ..., rows: _Optional[int] = ..., bytes: _Optional[int] = ..., load: _Optional[int] = ..., generation: _Optional[int] = ..., waiting: _Optional[int] = ..., disk: _Optional[_Union[DiskUse, _Mapping]] = ..., moved: bool = ...) -> None: ...

class DiskUse(_message.Message):
    __slots__ = ("rows", "file_bytes", "cached_bytes", "hits", "misses")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    FILE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHED_BYTES_FIELD_NUMBER: _ClassVar[int]
    HITS_FIELD_NUMBER: _ClassVar[int]
    MISSES_FIELD_NUMBER: _ClassVar[int]
    rows: int
    file_bytes: int
    cached_bytes: int
    hits: int
    misses: int
    def __init__(self, rows: _Optional[int] = ..., file_bytes: _Optional[int] = ..., cached_bytes: _Optional[int] = ..., hits: _Optional[int] = ..., misses: _Optional[int] = ...) -> None: ...

class Rows(_message.Message):
    __slots__ = ("table", "count", "ids_at", "values_at", "number", "complex", "dim", "lr", "layout", "version", "changed_only", "delete", "as_stored", "counted")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    IDS_AT_FIELD_NUMBER: _ClassVar[int]
    VALUES_AT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    COMPLEX_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CHANGED_ONLY_FIELD_NUMBER: _ClassVar[int]
    DELETE_FIELD_NUMBER: _ClassVar[int]
    AS_STORED_FIELD_NUMBER: _ClassVar[int]
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    table: str
    count: int
    ids_at: int
    values_at: int
    number: Number
    complex: bool
    dim: int
    lr: float
    layout: int
    version: Version
    changed_only: bool
    delete: bool
    as_stored: bool
    counted: bool
    def __init__(self, table: _Optional[str] = ..., count: _Optional[int] = ..., ids_at: _Optional[int] = ..., values_at: _Optional[int] = ..., number: _Optional[_Union[Number, str]] = ..., complex: bool = ..., dim: _Optional[int] = ..., lr: _Optional[float] = ..., layout: _Optional[int] = ..., version: _Optional[_Union[Version, _Mapping]] = ..., changed_only: bool = ..., delete: bool = ..., as_stored: bool = ..., counted: bool = ...) -> None: ...

class Version(_message.Message):
    __slots__ = ("history", "writes", "removals", "steps")
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    REMOVALS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    history: int
    writes: int
    removals: int
    steps: int
    def __init__(self, history: _Optional[int] = ..., writes: _Optional[int] = ..., removals: _Optional[int] = ..., steps: _Optional[int] = ...) -> None: ...

class Records(_message.Message):
    __slots__ = ("columns",)
    class Column(_message.Message):
        __slots__ = ("name", "number", "shape", "at")
        NAME_FIELD_NUMBER: _ClassVar[int]
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        AT_FIELD_NUMBER: _ClassVar[int]
        name: str
        number: Number
        shape: _containers.RepeatedScalarFieldContainer[int]
        at: int
        def __init__(self, name: _Optional[str] = ..., number: _Optional[_Union[Number, str]] = ..., shape: _Optional[_Iterable[int]] = ..., at: _Optional[int] = ...) -> None: ...
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[Records.Column]
    def __init__(self, columns: _Optional[_Iterable[_Union[Records.Column, _Mapping]]] = ...) -> None: ...

class Describe(_message.Message):
    __slots__ = ("count", "only")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    ONLY_FIELD_NUMBER: _ClassVar[int]
    count: str
    only: str
    def __init__(self, count: _Optional[str] = ..., only: _Optional[str] = ...) -> None: ...

class ShardInfo(_message.Message):
    __slots__ = ("index", "shards", "lineage", "cluster", "device", "durable", "tables", "job", "load", "needs_load", "generation", "leases", "disk", "takes_digests", "takes_deletes", "views", "checkpoint_root", "takes_storage_options", "has_disk_tier", "move", "takes_resizes")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    NEEDS_LOAD_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    DISK_FIELD_NUMBER: _ClassVar[int]
    TAKES_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    TAKES_DELETES_FIELD_NUMBER: _ClassVar[int]
    VIEWS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_ROOT_FIELD_NUMBER: _ClassVar[int]
    TAKES_STORAGE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    HAS_DISK_TIER_FIELD_NUMBER: _ClassVar[int]
    MOVE_FIELD_NUMBER: _ClassVar[int]
    TAKES_RESIZES_FIELD_NUMBER: _ClassVar[int]
    index: int
    shards: int
    lineage: int
    cluster: _containers.RepeatedScalarFieldContainer[int]
    device: str
    durable: bool
    tables: _containers.RepeatedCompositeFieldContainer[TableInfo]
    job: Job
    load: int
    needs_load: bool
    generation: int
    leases: int
    disk: int
    takes_digests: bool
    takes_deletes: bool
    views: int
    checkpoint_root: str
    takes_storage_options: bool
    has_disk_tier: bool
    move: Move
    takes_resizes: bool
    def __init__(self, index: _Optional[int] = ..., shards: _Optional[int] = ..., lineage: _Optional[int] = ..., cluster: _Optional[_Iterable[int]] = ..., device: _Optional[str] = ..., durable: bool = ..., tables: _Optional[_Iterable[_Union[TableInfo, _Mapping]]] = ..., job: _Optional[_Union[Job, _Mapping]] = ..., load: _Optional[int] = ..., needs_load: bool = ..., generation: _Optional[int] = ..., leases: _Optional[int] = ..., disk: _Optional[int] = ..., takes_digests: bool = ..., takes_deletes: bool = ..., views: _Optional[int] = ..., checkpoint_root: _Optional[str] = ..., takes_storage_options: bool = ..., has_disk_tier: bool = ..., move: _Optional[_Union[Move, _Mapping]] = ..., takes_resizes: bool = ...) -> None: ...

class Bind(_message.Message):
    __slots__ = ("cluster", "reset", "replaces")
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    RESET_FIELD_NUMBER: _ClassVar[int]
    REPLACES_FIELD_NUMBER: _ClassVar[int]
    cluster: _containers.RepeatedScalarFieldContainer[int]
    reset: bool
    replaces: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, cluster: _Optional[_Iterable[int]] = ..., reset: bool = ..., replaces: _Optional[_Iterable[int]] = ...) -> None: ...

class CreateTable(_message.Message):
    __slots__ = ("spec", "check_only", "generation")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    CHECK_ONLY_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    spec: TableSpec
    check_only: bool
    generation: int
    def __init__(self, spec: _Optional[_Union[TableSpec, _Mapping]] = ..., check_only: bool = ..., generation: _Optional[int] = ...) -> None: ...

class DropTable(_message.Message):
    __slots__ = ("name", "generation")
    NAME_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    name: str
    generation: int
    def __init__(self, name: _Optional[str] = ..., generation: _Optional[int] = ...) -> None: ...

class Pull(_message.Message):
    __slots__ = ("rows",)
    ROWS_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.RepeatedCompositeFieldContainer[Rows]
    def __init__(self, rows: _Optional[_Iterable[_Union[Rows, _Mapping]]] = ...) -> None: ...

class Inspect(_message.Message):
    __slots__ = ("rows", "state")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    rows: Rows
    state: bool
    def __init__(self, rows: _Optional[_Union[Rows, _Mapping]] = ..., state: bool = ...) -> None: ...

class Scan(_message.Message):
    __slots__ = ("table", "content", "cursor", "layout", "written_only")
    class Content(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        VALUES: _ClassVar[Scan.Content]
        ROWS: _ClassVar[Scan.Content]
        WAITING: _ClassVar[Scan.Content]
    VALUES: Scan.Content
    ROWS: Scan.Content
    WAITING: Scan.Content
    TABLE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_ONLY_FIELD_NUMBER: _ClassVar[int]
    table: str
    content: Scan.Content
    cursor: int
    layout: int
    written_only: bool
    def __init__(self, table: _Optional[str] = ..., content: _Optional[_Union[Scan.Content, str]] = ..., cursor: _Optional[int] = ..., layout: _Optional[int] = ..., written_only: bool = ...) -> None: ...

class Register(_message.Message):
    __slots__ = ("writer", "after")
    WRITER_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    writer: int
    after: int
    def __init__(self, writer: _Optional[int] = ..., after: _Optional[int] = ...) -> None: ...

class Write(_message.Message):
    __slots__ = ("writer", "number", "rows", "assign", "check_only", "reserve", "promised")
    WRITER_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    ASSIGN_FIELD_NUMBER: _ClassVar[int]
    CHECK_ONLY_FIELD_NUMBER: _ClassVar[int]
    RESERVE_FIELD_NUMBER: _ClassVar[int]
    PROMISED_FIELD_NUMBER: _ClassVar[int]
    writer: int
    number: int
    rows: _containers.RepeatedCompositeFieldContainer[Rows]
    assign: bool
    check_only: bool
    reserve: int
    promised: bool
    def __init__(self, writer: _Optional[int] = ..., number: _Optional[int] = ..., rows: _Optional[_Iterable[_Union[Rows, _Mapping]]] = ..., assign: bool = ..., check_only: bool = ..., reserve: _Optional[int] = ..., promised: bool = ...) -> None: ...

class Forget(_message.Message):
    __slots__ = ("writers",)
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    writers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, writers: _Optional[_Iterable[int]] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("run", "name", "members", "round", "step", "retired", "trained", "setup", "recent", "loading", "last", "resizing")
    RUN_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    RETIRED_FIELD_NUMBER: _ClassVar[int]
    TRAINED_FIELD_NUMBER: _ClassVar[int]
    SETUP_FIELD_NUMBER: _ClassVar[int]
    RECENT_FIELD_NUMBER: _ClassVar[int]
    LOADING_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    RESIZING_FIELD_NUMBER: _ClassVar[int]
    run: int
    name: str
    members: _containers.RepeatedCompositeFieldContainer[Member]
    round: int
    step: int
    retired: bool
    trained: bool
    setup: _containers.RepeatedCompositeFieldContainer[Marks]
    recent: _containers.RepeatedCompositeFieldContainer[Marks]
    loading: int
    last: Commit
    resizing: bool
    def __init__(self, run: _Optional[int] = ..., name: _Optional[str] = ..., members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., round: _Optional[int] = ..., step: _Optional[int] = ..., retired: bool = ..., trained: bool = ..., setup: _Optional[_Iterable[_Union[Marks, _Mapping]]] = ..., recent: _Optional[_Iterable[_Union[Marks, _Mapping]]] = ..., loading: _Optional[int] = ..., last: _Optional[_Union[Commit, _Mapping]] = ..., resizing: bool = ...) -> None: ...

class Marks(_message.Message):
    __slots__ = ("marks", "table")
    MARKS_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    marks: _containers.RepeatedScalarFieldContainer[int]
    table: str
    def __init__(self, marks: _Optional[_Iterable[int]] = ..., table: _Optional[str] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("client", "fence", "left", "holding")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    FENCE_FIELD_NUMBER: _ClassVar[int]
    LEFT_FIELD_NUMBER: _ClassVar[int]
    HOLDING_FIELD_NUMBER: _ClassVar[int]
    client: int
    fence: int
    left: bool
    holding: Part.Kind
    def __init__(self, client: _Optional[int] = ..., fence: _Optional[int] = ..., left: bool = ..., holding: _Optional[_Union[Part.Kind, str]] = ...) -> None: ...

class Retire(_message.Message):
    __slots__ = ("run", "resizing")
    RUN_FIELD_NUMBER: _ClassVar[int]
    RESIZING_FIELD_NUMBER: _ClassVar[int]
    run: int
    resizing: bool
    def __init__(self, run: _Optional[int] = ..., resizing: bool = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("job", "rank", "client", "fence")
    JOB_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    FENCE_FIELD_NUMBER: _ClassVar[int]
    job: Job
    rank: int
    client: int
    fence: int
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., rank: _Optional[int] = ..., client: _Optional[int] = ..., fence: _Optional[int] = ...) -> None: ...

class Part(_message.Message):
    __slots__ = ("run", "round", "rank", "client", "attempt", "kind", "rows", "veto", "out_of_space", "mark", "step", "skip")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PUSH: _ClassVar[Part.Kind]
        ASSIGN: _ClassVar[Part.Kind]
        LEAVE: _ClassVar[Part.Kind]
        LOAD: _ClassVar[Part.Kind]
        LOADED: _ClassVar[Part.Kind]
    PUSH: Part.Kind
    ASSIGN: Part.Kind
    LEAVE: Part.Kind
    LOAD: Part.Kind
    LOADED: Part.Kind
    RUN_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    VETO_FIELD_NUMBER: _ClassVar[int]
    OUT_OF_SPACE_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SKIP_FIELD_NUMBER: _ClassVar[int]
    run: int
    round: int
    rank: int
    client: int
    attempt: int
    kind: Part.Kind
    rows: _containers.RepeatedCompositeFieldContainer[Rows]
    veto: str
    out_of_space: bool
    mark: int
    step: int
    skip: bool
    def __init__(self, run: _Optional[int] = ..., round: _Optional[int] = ..., rank: _Optional[int] = ..., client: _Optional[int] = ..., attempt: _Optional[int] = ..., kind: _Optional[_Union[Part.Kind, str]] = ..., rows: _Optional[_Iterable[_Union[Rows, _Mapping]]] = ..., veto: _Optional[str] = ..., out_of_space: bool = ..., mark: _Optional[int] = ..., step: _Optional[int] = ..., skip: bool = ...) -> None: ...

class Poll(_message.Message):
    __slots__ = ("run", "round", "rank", "client")
    RUN_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    run: int
    round: int
    rank: int
    client: int
    def __init__(self, run: _Optional[int] = ..., round: _Optional[int] = ..., rank: _Optional[int] = ..., client: _Optional[int] = ...) -> None: ...

class Withdraw(_message.Message):
    __slots__ = ("run", "round", "rank", "client", "fence", "force")
    RUN_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    FENCE_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    run: int
    round: int
    rank: int
    client: int
    fence: int
    force: bool
    def __init__(self, run: _Optional[int] = ..., round: _Optional[int] = ..., rank: _Optional[int] = ..., client: _Optional[int] = ..., fence: _Optional[int] = ..., force: bool = ...) -> None: ...

class Commit(_message.Message):
    __slots__ = ("run", "round", "attempts", "refusal", "out_of_space", "step", "seal", "evidence", "skipped", "digest")
    RUN_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    OUT_OF_SPACE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SEAL_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    run: int
    round: int
    attempts: _containers.RepeatedScalarFieldContainer[int]
    refusal: str
    out_of_space: bool
    step: int
    seal: bytes
    evidence: _containers.RepeatedCompositeFieldContainer[Commit]
    skipped: bool
    digest: bytes
    def __init__(self, run: _Optional[int] = ..., round: _Optional[int] = ..., attempts: _Optional[_Iterable[int]] = ..., refusal: _Optional[str] = ..., out_of_space: bool = ..., step: _Optional[int] = ..., seal: _Optional[bytes] = ..., evidence: _Optional[_Iterable[_Union[Commit, _Mapping]]] = ..., skipped: bool = ..., digest: _Optional[bytes] = ...) -> None: ...

class Round(_message.Message):
    __slots__ = ("run", "number", "step", "load", "ready", "last", "waiting_for")
    RUN_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    run: int
    number: int
    step: int
    load: int
    ready: Commit
    last: Commit
    waiting_for: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, run: _Optional[int] = ..., number: _Optional[int] = ..., step: _Optional[int] = ..., load: _Optional[int] = ..., ready: _Optional[_Union[Commit, _Mapping]] = ..., last: _Optional[_Union[Commit, _Mapping]] = ..., waiting_for: _Optional[_Iterable[int]] = ...) -> None: ...

class Freeze(_message.Message):
    __slots__ = ("reader", "tables", "values_only", "track", "since", "count", "written_only", "with_expired")
    class SinceEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Moment
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Moment, _Mapping]] = ...) -> None: ...
    READER_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    VALUES_ONLY_FIELD_NUMBER: _ClassVar[int]
    TRACK_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_ONLY_FIELD_NUMBER: _ClassVar[int]
    WITH_EXPIRED_FIELD_NUMBER: _ClassVar[int]
    reader: int
    tables: _containers.RepeatedScalarFieldContainer[str]
    values_only: bool
    track: bool
    since: _containers.MessageMap[str, Moment]
    count: bool
    written_only: bool
    with_expired: bool
    def __init__(self, reader: _Optional[int] = ..., tables: _Optional[_Iterable[str]] = ..., values_only: bool = ..., track: bool = ..., since: _Optional[_Mapping[str, Moment]] = ..., count: bool = ..., written_only: bool = ..., with_expired: bool = ...) -> None: ...

class Moment(_message.Message):
    __slots__ = ("rows", "waiting")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    rows: Version
    waiting: Version
    def __init__(self, rows: _Optional[_Union[Version, _Mapping]] = ..., waiting: _Optional[_Union[Version, _Mapping]] = ...) -> None: ...

class Cursor(_message.Message):
    __slots__ = ("shards",)
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    shards: _containers.RepeatedCompositeFieldContainer[Moment]
    def __init__(self, shards: _Optional[_Iterable[_Union[Moment, _Mapping]]] = ...) -> None: ...

class View(_message.Message):
    __slots__ = ("key", "tables")
    class Table(_message.Message):
        __slots__ = ("moment", "changes_only", "rows")
        MOMENT_FIELD_NUMBER: _ClassVar[int]
        CHANGES_ONLY_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        moment: Moment
        changes_only: bool
        rows: int
        def __init__(self, moment: _Optional[_Union[Moment, _Mapping]] = ..., changes_only: bool = ..., rows: _Optional[int] = ...) -> None: ...
    class TablesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: View.Table
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[View.Table, _Mapping]] = ...) -> None: ...
    KEY_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    key: int
    tables: _containers.MessageMap[str, View.Table]
    def __init__(self, key: _Optional[int] = ..., tables: _Optional[_Mapping[str, View.Table]] = ...) -> None: ...

class ReadView(_message.Message):
    __slots__ = ("key", "piece", "hurried")
    KEY_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    HURRIED_FIELD_NUMBER: _ClassVar[int]
    key: int
    piece: int
    hurried: bool
    def __init__(self, key: _Optional[int] = ..., piece: _Optional[int] = ..., hurried: bool = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("table", "content", "removed", "last")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    table: str
    content: Scan.Content
    removed: bool
    last: bool
    def __init__(self, table: _Optional[str] = ..., content: _Optional[_Union[Scan.Content, str]] = ..., removed: bool = ..., last: bool = ...) -> None: ...

class RankView(_message.Message):
    __slots__ = ("key", "piece", "k", "count", "width", "queries_at", "floors_at")
    KEY_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    QUERIES_AT_FIELD_NUMBER: _ClassVar[int]
    FLOORS_AT_FIELD_NUMBER: _ClassVar[int]
    key: int
    piece: int
    k: int
    count: int
    width: int
    queries_at: int
    floors_at: int
    def __init__(self, key: _Optional[int] = ..., piece: _Optional[int] = ..., k: _Optional[int] = ..., count: _Optional[int] = ..., width: _Optional[int] = ..., queries_at: _Optional[int] = ..., floors_at: _Optional[int] = ...) -> None: ...

class CloseView(_message.Message):
    __slots__ = ("reader",)
    READER_FIELD_NUMBER: _ClassVar[int]
    reader: int
    def __init__(self, reader: _Optional[int] = ...) -> None: ...

class Pin(_message.Message):
    __slots__ = ("lease", "seconds", "by_reader")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    BY_READER_FIELD_NUMBER: _ClassVar[int]
    lease: int
    seconds: int
    by_reader: bool
    def __init__(self, lease: _Optional[int] = ..., seconds: _Optional[int] = ..., by_reader: bool = ...) -> None: ...

class ProbeDisk(_message.Message):
    __slots__ = ("number",)
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    number: int
    def __init__(self, number: _Optional[int] = ...) -> None: ...

class BeginLoad(_message.Message):
    __slots__ = ("load", "tables", "check_only", "job", "member", "log_bytes", "after_reset")
    LOAD_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    CHECK_ONLY_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    LOG_BYTES_FIELD_NUMBER: _ClassVar[int]
    AFTER_RESET_FIELD_NUMBER: _ClassVar[int]
    load: int
    tables: _containers.RepeatedCompositeFieldContainer[TableInfo]
    check_only: bool
    job: Job
    member: Poll
    log_bytes: int
    after_reset: bool
    def __init__(self, load: _Optional[int] = ..., tables: _Optional[_Iterable[_Union[TableInfo, _Mapping]]] = ..., check_only: bool = ..., job: _Optional[_Union[Job, _Mapping]] = ..., member: _Optional[_Union[Poll, _Mapping]] = ..., log_bytes: _Optional[int] = ..., after_reset: bool = ...) -> None: ...

class Fit(_message.Message):
    __slots__ = ("growth", "pools", "file_growth", "disk", "disk_room")
    class PoolsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    GROWTH_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    FILE_GROWTH_FIELD_NUMBER: _ClassVar[int]
    DISK_FIELD_NUMBER: _ClassVar[int]
    DISK_ROOM_FIELD_NUMBER: _ClassVar[int]
    growth: int
    pools: _containers.ScalarMap[int, int]
    file_growth: int
    disk: int
    disk_room: int
    def __init__(self, growth: _Optional[int] = ..., pools: _Optional[_Mapping[int, int]] = ..., file_growth: _Optional[int] = ..., disk: _Optional[int] = ..., disk_room: _Optional[int] = ...) -> None: ...

class Restore(_message.Message):
    __slots__ = ("load", "table", "records", "allow_non_finite", "from_file")
    LOAD_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    ALLOW_NON_FINITE_FIELD_NUMBER: _ClassVar[int]
    FROM_FILE_FIELD_NUMBER: _ClassVar[int]
    load: int
    table: str
    records: Records
    allow_non_finite: bool
    from_file: bool
    def __init__(self, load: _Optional[int] = ..., table: _Optional[str] = ..., records: _Optional[_Union[Records, _Mapping]] = ..., allow_non_finite: bool = ..., from_file: bool = ...) -> None: ...

class EndLoad(_message.Message):
    __slots__ = ("load",)
    LOAD_FIELD_NUMBER: _ClassVar[int]
    load: int
    def __init__(self, load: _Optional[int] = ...) -> None: ...

class ListedFile(_message.Message):
    __slots__ = ("path", "checksum", "rows", "content", "removed", "kept")
    PATH_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    path: str
    checksum: str
    rows: int
    content: Scan.Content
    removed: bool
    kept: bytes
    def __init__(self, path: _Optional[str] = ..., checksum: _Optional[str] = ..., rows: _Optional[int] = ..., content: _Optional[_Union[Scan.Content, str]] = ..., removed: bool = ..., kept: _Optional[bytes] = ...) -> None: ...

class FileReport(_message.Message):
    __slots__ = ("problem", "flawed")
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    FLAWED_FIELD_NUMBER: _ClassVar[int]
    problem: str
    flawed: bool
    def __init__(self, problem: _Optional[str] = ..., flawed: bool = ...) -> None: ...

class FindFile(_message.Message):
    __slots__ = ("file",)
    FILE_FIELD_NUMBER: _ClassVar[int]
    file: ListedFile
    def __init__(self, file: _Optional[_Union[ListedFile, _Mapping]] = ...) -> None: ...

class SaveView(_message.Message):
    __slots__ = ("key", "piece", "folder")
    KEY_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    key: int
    piece: int
    folder: str
    def __init__(self, key: _Optional[int] = ..., piece: _Optional[int] = ..., folder: _Optional[str] = ...) -> None: ...

class SavedFile(_message.Message):
    __slots__ = ("table", "file", "flaw")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    FLAW_FIELD_NUMBER: _ClassVar[int]
    table: str
    file: ListedFile
    flaw: str
    def __init__(self, table: _Optional[str] = ..., file: _Optional[_Union[ListedFile, _Mapping]] = ..., flaw: _Optional[str] = ...) -> None: ...

class CheckFiles(_message.Message):
    __slots__ = ("table", "files", "optimizer_state", "allow_non_finite", "target")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_STATE_FIELD_NUMBER: _ClassVar[int]
    ALLOW_NON_FINITE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    table: TableInfo
    files: _containers.RepeatedCompositeFieldContainer[ListedFile]
    optimizer_state: bool
    allow_non_finite: bool
    target: TableSpec
    def __init__(self, table: _Optional[_Union[TableInfo, _Mapping]] = ..., files: _Optional[_Iterable[_Union[ListedFile, _Mapping]]] = ..., optimizer_state: bool = ..., allow_non_finite: bool = ..., target: _Optional[_Union[TableSpec, _Mapping]] = ...) -> None: ...

class RestoreFiles(_message.Message):
    __slots__ = ("load", "spec", "files", "optimizer_state", "allow_non_finite")
    LOAD_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_STATE_FIELD_NUMBER: _ClassVar[int]
    ALLOW_NON_FINITE_FIELD_NUMBER: _ClassVar[int]
    load: int
    spec: TableSpec
    files: _containers.RepeatedCompositeFieldContainer[ListedFile]
    optimizer_state: bool
    allow_non_finite: bool
    def __init__(self, load: _Optional[int] = ..., spec: _Optional[_Union[TableSpec, _Mapping]] = ..., files: _Optional[_Iterable[_Union[ListedFile, _Mapping]]] = ..., optimizer_state: bool = ..., allow_non_finite: bool = ...) -> None: ...

class Pairing(_message.Message):
    __slots__ = ("epoch", "primary", "standby", "primary_address", "other_address", "gave_way", "lineage")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    PRIMARY_FIELD_NUMBER: _ClassVar[int]
    STANDBY_FIELD_NUMBER: _ClassVar[int]
    PRIMARY_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    OTHER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    GAVE_WAY_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    primary: int
    standby: int
    primary_address: str
    other_address: str
    gave_way: bool
    lineage: int
    def __init__(self, epoch: _Optional[int] = ..., primary: _Optional[int] = ..., standby: _Optional[int] = ..., primary_address: _Optional[str] = ..., other_address: _Optional[str] = ..., gave_way: bool = ..., lineage: _Optional[int] = ...) -> None: ...

class Standing(_message.Message):
    __slots__ = ("role", "copy", "address", "index", "shards", "has_data", "pairing", "number", "arbiter", "in_step", "lag", "lag_seconds", "problem", "serves", "said_at", "flushed")
    class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PRIMARY: _ClassVar[Standing.Role]
        STANDBY: _ClassVar[Standing.Role]
        JOINING: _ClassVar[Standing.Role]
    PRIMARY: Standing.Role
    STANDBY: Standing.Role
    JOINING: Standing.Role
    ROLE_FIELD_NUMBER: _ClassVar[int]
    COPY_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    HAS_DATA_FIELD_NUMBER: _ClassVar[int]
    PAIRING_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ARBITER_FIELD_NUMBER: _ClassVar[int]
    IN_STEP_FIELD_NUMBER: _ClassVar[int]
    LAG_FIELD_NUMBER: _ClassVar[int]
    LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    SERVES_FIELD_NUMBER: _ClassVar[int]
    SAID_AT_FIELD_NUMBER: _ClassVar[int]
    FLUSHED_FIELD_NUMBER: _ClassVar[int]
    role: Standing.Role
    copy: int
    address: str
    index: int
    shards: int
    has_data: bool
    pairing: Pairing
    number: int
    arbiter: str
    in_step: bool
    lag: int
    lag_seconds: float
    problem: str
    serves: bool
    said_at: float
    flushed: bool
    def __init__(self, role: _Optional[_Union[Standing.Role, str]] = ..., copy: _Optional[int] = ..., address: _Optional[str] = ..., index: _Optional[int] = ..., shards: _Optional[int] = ..., has_data: bool = ..., pairing: _Optional[_Union[Pairing, _Mapping]] = ..., number: _Optional[int] = ..., arbiter: _Optional[str] = ..., in_step: bool = ..., lag: _Optional[int] = ..., lag_seconds: _Optional[float] = ..., problem: _Optional[str] = ..., serves: bool = ..., said_at: _Optional[float] = ..., flushed: bool = ...) -> None: ...

class Greet(_message.Message):
    __slots__ = ("standing",)
    STANDING_FIELD_NUMBER: _ClassVar[int]
    standing: Standing
    def __init__(self, standing: _Optional[_Union[Standing, _Mapping]] = ...) -> None: ...

class Enlist(_message.Message):
    __slots__ = ("standing", "since", "copy", "holds_writers", "primary_address")
    class SinceEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Moment
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Moment, _Mapping]] = ...) -> None: ...
    STANDING_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    COPY_FIELD_NUMBER: _ClassVar[int]
    HOLDS_WRITERS_FIELD_NUMBER: _ClassVar[int]
    PRIMARY_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    standing: Standing
    since: _containers.MessageMap[str, Moment]
    copy: int
    holds_writers: bool
    primary_address: str
    def __init__(self, standing: _Optional[_Union[Standing, _Mapping]] = ..., since: _Optional[_Mapping[str, Moment]] = ..., copy: _Optional[int] = ..., holds_writers: bool = ..., primary_address: _Optional[str] = ...) -> None: ...

class Follow(_message.Message):
    __slots__ = ("copy", "number", "beat", "durable")
    COPY_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    BEAT_FIELD_NUMBER: _ClassVar[int]
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    copy: int
    number: int
    beat: int
    durable: bool
    def __init__(self, copy: _Optional[int] = ..., number: _Optional[int] = ..., beat: _Optional[int] = ..., durable: bool = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("records", "beat", "gap")
    class Record(_message.Message):
        __slots__ = ("request", "at", "size")
        REQUEST_FIELD_NUMBER: _ClassVar[int]
        AT_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        request: bytes
        at: int
        size: int
        def __init__(self, request: _Optional[bytes] = ..., at: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    BEAT_FIELD_NUMBER: _ClassVar[int]
    GAP_FIELD_NUMBER: _ClassVar[int]
    records: _containers.RepeatedCompositeFieldContainer[Batch.Record]
    beat: int
    gap: bool
    def __init__(self, records: _Optional[_Iterable[_Union[Batch.Record, _Mapping]]] = ..., beat: _Optional[int] = ..., gap: bool = ...) -> None: ...

class Promote(_message.Message):
    __slots__ = ("empty",)
    EMPTY_FIELD_NUMBER: _ClassVar[int]
    empty: bool
    def __init__(self, empty: bool = ...) -> None: ...

class Move(_message.Message):
    __slots__ = ("number", "stage", "sources", "targets", "addresses", "torn", "counters", "carried")
    class Stage(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NONE: _ClassVar[Move.Stage]
        COPYING: _ClassVar[Move.Stage]
        PAUSED: _ClassVar[Move.Stage]
        STAYED: _ClassVar[Move.Stage]
        LEFT: _ClassVar[Move.Stage]
        ARRIVING: _ClassVar[Move.Stage]
        ARRIVED: _ClassVar[Move.Stage]
    NONE: Move.Stage
    COPYING: Move.Stage
    PAUSED: Move.Stage
    STAYED: Move.Stage
    LEFT: Move.Stage
    ARRIVING: Move.Stage
    ARRIVED: Move.Stage
    class Numbers(_message.Message):
        __slots__ = ("by_shard",)
        BY_SHARD_FIELD_NUMBER: _ClassVar[int]
        by_shard: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, by_shard: _Optional[_Iterable[int]] = ...) -> None: ...
    class TornEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Move.Numbers
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Move.Numbers, _Mapping]] = ...) -> None: ...
    class CountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    TORN_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    CARRIED_FIELD_NUMBER: _ClassVar[int]
    number: int
    stage: Move.Stage
    sources: _containers.RepeatedScalarFieldContainer[int]
    targets: _containers.RepeatedScalarFieldContainer[int]
    addresses: _containers.RepeatedScalarFieldContainer[str]
    torn: _containers.MessageMap[int, Move.Numbers]
    counters: _containers.ScalarMap[str, int]
    carried: int
    def __init__(self, number: _Optional[int] = ..., stage: _Optional[_Union[Move.Stage, str]] = ..., sources: _Optional[_Iterable[int]] = ..., targets: _Optional[_Iterable[int]] = ..., addresses: _Optional[_Iterable[str]] = ..., torn: _Optional[_Mapping[int, Move.Numbers]] = ..., counters: _Optional[_Mapping[str, int]] = ..., carried: _Optional[int] = ...) -> None: ...

class Carry(_message.Message):
    __slots__ = ("move", "number", "tables", "rows", "state")
    class Tables(_message.Message):
        __slots__ = ("tables",)
        TABLES_FIELD_NUMBER: _ClassVar[int]
        tables: _containers.RepeatedCompositeFieldContainer[TableInfo]
        def __init__(self, tables: _Optional[_Iterable[_Union[TableInfo, _Mapping]]] = ...) -> None: ...
    class Rows(_message.Message):
        __slots__ = ("piece", "records")
        PIECE_FIELD_NUMBER: _ClassVar[int]
        RECORDS_FIELD_NUMBER: _ClassVar[int]
        piece: Piece
        records: Records
        def __init__(self, piece: _Optional[_Union[Piece, _Mapping]] = ..., records: _Optional[_Union[Records, _Mapping]] = ...) -> None: ...
    class State(_message.Message):
        __slots__ = ("job", "writers")
        class WritersEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: int
            value: int
            def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
        JOB_FIELD_NUMBER: _ClassVar[int]
        WRITERS_FIELD_NUMBER: _ClassVar[int]
        job: Job
        writers: _containers.ScalarMap[int, int]
        def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., writers: _Optional[_Mapping[int, int]] = ...) -> None: ...
    MOVE_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    move: int
    number: int
    tables: Carry.Tables
    rows: Carry.Rows
    state: Carry.State
    def __init__(self, move: _Optional[int] = ..., number: _Optional[int] = ..., tables: _Optional[_Union[Carry.Tables, _Mapping]] = ..., rows: _Optional[_Union[Carry.Rows, _Mapping]] = ..., state: _Optional[_Union[Carry.State, _Mapping]] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("info", "writers", "files", "parts", "number", "copy", "pairing", "move")
    class File(_message.Message):
        __slots__ = ("name", "table", "checksum", "removed")
        NAME_FIELD_NUMBER: _ClassVar[int]
        TABLE_FIELD_NUMBER: _ClassVar[int]
        CHECKSUM_FIELD_NUMBER: _ClassVar[int]
        REMOVED_FIELD_NUMBER: _ClassVar[int]
        name: str
        table: str
        checksum: str
        removed: Scan.Content
        def __init__(self, name: _Optional[str] = ..., table: _Optional[str] = ..., checksum: _Optional[str] = ..., removed: _Optional[_Union[Scan.Content, str]] = ...) -> None: ...
    class WritersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    INFO_FIELD_NUMBER: _ClassVar[int]
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    COPY_FIELD_NUMBER: _ClassVar[int]
    PAIRING_FIELD_NUMBER: _ClassVar[int]
    MOVE_FIELD_NUMBER: _ClassVar[int]
    info: ShardInfo
    writers: _containers.ScalarMap[int, int]
    files: _containers.RepeatedCompositeFieldContainer[Snapshot.File]
    parts: int
    number: int
    copy: int
    pairing: Pairing
    move: Move
    def __init__(self, info: _Optional[_Union[ShardInfo, _Mapping]] = ..., writers: _Optional[_Mapping[int, int]] = ..., files: _Optional[_Iterable[_Union[Snapshot.File, _Mapping]]] = ..., parts: _Optional[int] = ..., number: _Optional[int] = ..., copy: _Optional[int] = ..., pairing: _Optional[_Union[Pairing, _Mapping]] = ..., move: _Optional[_Union[Move, _Mapping]] = ...) -> None: ...
