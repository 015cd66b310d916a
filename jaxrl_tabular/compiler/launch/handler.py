"""The XLA FFI handler that runs every kernel on a CPU, as LLVM IR.

The types mirror XLA's `c_api.h` at version 0.3, which later versions only extend.

A call's operands are `count`, `active`, the fixed arrays and the state; its results are the state,
in place, and the scratch. It has two attributes. `kernel` is text from which `@loader` makes
machine code, unless that has been given to `@publish`. `layout` is an array of int64: a `%Layout`,
then the length of each batch axis from the last to the first, and then for each array its item size
and its strides along those.

A kernel's function says whether it finished. Quick code gives up when its allowance is spent, and
is called again once `@loader` has replaced it, or else with no limit.

The runs go in blocks of `width`. Threads of XLA's pool claim blocks until none is left, and whoever
finishes the last one completes the call's future. So no thread ever waits for another.
"""

from jaxrl_tabular.compiler.snippets import item, loop

UNLIMITED = 2**62  # As an allowance
_SLOTS = 4096  # Of the table of kernels. Each begins a linked list.
_MOST_CLAIMED = 16  # Blocks at a time. Threads that write to neighbouring ones slow each other.
_PARTS_FOR_A_THREAD = 2  # Of the blocks that are left, so that the threads finish together


def _field(name: str, type: str, record: str, base: str, *path: int) -> str:
    """Defines `%name.at`, the address of a field, and `%name`, its value."""
    indices = "".join(f", i32 {index}" for index in path)
    return (
        f"%{name}.at = getelementptr %{record}, ptr %{base}, i32 0{indices}\n"
        f"%{name} = load {type}, ptr %{name}.at"
    )


def _call(name: str, number: int, *fields: str) -> str:
    """Calls entry `number` of `%api`. Its record of arguments has a size, null and `fields`."""
    values = f"i64 {16 + 8 * len(fields)}", "ptr null", *fields
    stores = (
        f"%{name}.{i} = getelementptr i64, ptr %{name}.args, i32 {i}\nstore {x}, ptr %{name}.{i}"
        for i, x in enumerate(values)
    )
    return "\n".join(
        [
            f"%{name}.args = alloca i64, i32 {len(values)}",
            *stores,
            item(f"{name}.function", "ptr", "api", str(number)),
            f"%{name} = call ptr %{name}.function(ptr %{name}.args)",
        ]
    )


_ERROR_CREATE, _ERROR_DESTROY, _SCHEDULE, _THREADS, _FUTURE_CREATE, _FUTURE_SET = (
    6,
    8,
    17,
    18,
    19,
    20,
)
_METADATA_EXTENSION, _INTERNAL_ERROR, _VERSION = 1, 13, "<i32 0, i32 3>"
_MESSAGE = "jaxrl_tabular could not compile a kernel: its log says why, unless Python is exiting"

_TYPES = f"""
%Extension = type {{i64, i32, ptr, ptr}}  ; size, type, next, metadata
%Metadata = type {{i64, i64, ptr, i32, i32, i32}}  ; ..., major, minor, traits
%List = type {{i64, ptr, i64, ptr, ptr}}  ; ..., length, types, items
%Attributes = type {{i64, ptr, i64, ptr, ptr, ptr}}  ; ..., items
%Frame = type {{i64, ptr, ptr, ptr, i32, %List, %List, %Attributes, ptr}}
%Buffer = type {{i64, ptr, i32, ptr}}  ; ..., data
%Text = type {{ptr, i64}}
%Array = type {{i32, i64, ptr}}  ; ..., data

%Layout = type {{i64, i64, i64, i64, i64, i64, i64, [0 x i64]}}
; key, threads, width, arrays, fixed arrays, runs, batch axes
%Kernel = type {{i64, ptr, ptr, ptr}}  ; key, function, next in its slot, allowance
%Job = type {{i64, i64, i64, ptr, ptr, ptr, ptr, i64, i64, i32, %Text, [0 x ptr]}}
; next block, unfinished blocks, threads that hold it, api, future, kernel, layout, blocks,
; active runs, count, text, arrays

@loader = global ptr null
@threads_in_loader = internal global i64 0
@kernels = internal global [{_SLOTS} x ptr] zeroinitializer
@message = private constant [{len(_MESSAGE) + 1} x i8] c"{_MESSAGE}\\00"
declare ptr @malloc(i64)
declare void @free(ptr)
"""

_ADD_AXIS = f"""
{item("length", "i64", "lengths", "%axis")}
{item("stride", "i64", "strides", "%axis")}
%rest = load i64, ptr %left
br label %compare
compare:
%wraps = icmp uge i64 %rest, %length
br i1 %wraps, label %divide, label %divided
divide:
%remainder = urem i64 %rest, %length
%quotient = udiv i64 %rest, %length
br label %divided
divided:
%index = phi i64 [%rest, %compare], [%remainder, %divide]
%outer = phi i64 [0, %compare], [%quotient, %divide]
store i64 %outer, ptr %left
%along = mul i64 %index, %stride
%so.far = load i64, ptr %offset
%sum = add i64 %so.far, %along
store i64 %sum, ptr %offset
"""

# Spare lanes repeat the last run, so they write the very values that it does.
_PLACE_LANE = f"""
%number = add i64 %first, %lane
%run = call i64 @llvm.smin.i64(i64 %number, i64 %last)
store i64 %run, ptr %left
store i64 0, ptr %offset
{loop("axis", "%axes", _ADD_AXIS)}
%found = load i64, ptr %offset
%origin = trunc i64 %found to i32
%relative = select i1 %alone, i32 0, i32 %origin
%place = getelementptr i32, ptr %own.origins, i64 %lane
store i32 %relative, ptr %place
"""

# A lane that is alone has its offset in its pointer, so that its batch can pass 2^31 elements.
_PLACE_ARRAY = f"""
%row = mul i64 %array, %row.length
{item("size", "i64", "rows", "%row")}
%strides = getelementptr i64, ptr %size.at, i64 1
%own.first = mul i64 %array, %width
%own.origins = getelementptr i32, ptr %origins, i64 %own.first
{loop("lane", "%width", _PLACE_LANE)}
{item("start", "ptr", "data", "%array")}
%elements = load i64, ptr %offset
%bytes = mul i64 %elements, %size
%skipped = select i1 %alone, i64 %bytes, i64 0
%pointer = getelementptr i8, ptr %start, i64 %skipped
%slot = getelementptr ptr, ptr %pointers, i64 %array
store ptr %pointer, ptr %slot
"""

_RUN_BLOCK = f"""
define internal void @run_block(ptr %job, i64 %block) noinline {{
{_field("kernel", "ptr", "Job", "job", 5)}
{_field("layout", "ptr", "Job", "job", 6)}
{_field("active", "i64", "Job", "job", 8)}
{_field("count", "i32", "Job", "job", 9)}
{_field("width", "i64", "Layout", "layout", 2)}
{_field("arrays", "i64", "Layout", "layout", 3)}
{_field("axes", "i64", "Layout", "layout", 6)}
%data = getelementptr %Job, ptr %job, i32 0, i32 11
%lengths = getelementptr %Layout, ptr %layout, i32 0, i32 7
%rows = getelementptr i64, ptr %lengths, i64 %axes
%row.length = add i64 %axes, 1
%places = mul i64 %arrays, %width
%pointers = alloca ptr, i64 %arrays
%origins = alloca i32, i64 %places
%left = alloca i64
%offset = alloca i64
%first = mul i64 %block, %width
%last = sub i64 %active, 1
%alone = icmp eq i64 %width, 1
{loop("array", "%arrays", _PLACE_ARRAY)}
%remaining = sub i64 %active, %first
%real = call i64 @llvm.smin.i64(i64 %remaining, i64 %width)
%lanes = trunc i64 %real to i32
%function.at = getelementptr %Kernel, ptr %kernel, i32 0, i32 1
br label %attempt
attempt:
%function = load atomic ptr, ptr %function.at acquire, align 8
%finished = call zeroext i1 %function(ptr %pointers, ptr %origins, i32 %count, i32 %lanes)
br i1 %finished, label %end, label %optimise
optimise:
%text = getelementptr %Job, ptr %job, i32 0, i32 10
%optimised = call ptr @ask_loader(ptr %text, i1 true)
%is.missing = icmp eq ptr %optimised, null
br i1 %is.missing, label %allow.all, label %attempt
allow.all:
{_field("allowance", "ptr", "Kernel", "kernel", 3)}
store atomic i64 {UNLIMITED}, ptr %allowance monotonic, align 8
br label %attempt
end: ret void
}}
"""

_RUN_CLAIMED = """
%block = add i64 %first, %turn
call void @run_block(ptr %job, i64 %block)
"""

_WORK = f"""
define void @work(ptr %job) {{
{_field("api", "ptr", "Job", "job", 3)}
{_field("future", "ptr", "Job", "job", 4)}
{_field("blocks", "i64", "Job", "job", 7)}
%unfinished = getelementptr %Job, ptr %job, i32 0, i32 1
%holders = getelementptr %Job, ptr %job, i32 0, i32 2
{_field("layout", "ptr", "Job", "job", 6)}
{_field("threads", "i64", "Layout", "layout", 1)}
%parts = mul i64 %threads, {_PARTS_FOR_A_THREAD}
br label %claim
claim:
%taken = load atomic i64, ptr %job monotonic, align 8
%free = sub i64 %blocks, %taken
%share = sdiv i64 %free, %parts
%some = call i64 @llvm.smax.i64(i64 %share, i64 1)
%most = call i64 @llvm.smin.i64(i64 %some, i64 {_MOST_CLAIMED})
%first = atomicrmw add ptr %job, i64 %most seq_cst
%exists = icmp slt i64 %first, %blocks
br i1 %exists, label %run, label %leave
run:
%left = sub i64 %blocks, %first
%claimed = call i64 @llvm.smin.i64(i64 %left, i64 %most)
{loop("turn", "%claimed", _RUN_CLAIMED)}
%before = atomicrmw sub ptr %unfinished, i64 %claimed seq_cst
%was.last = icmp eq i64 %before, %claimed
%awaited = icmp ne ptr %future, null
%completes = and i1 %was.last, %awaited
br i1 %completes, label %complete, label %claim
complete:
{_call("set", _FUTURE_SET, "ptr %future")}
br label %leave
leave:
%held = atomicrmw sub ptr %holders, i64 1 seq_cst
%unused = icmp eq i64 %held, 1
br i1 %unused, label %release, label %end
release:
call void @free(ptr %job)
br label %end
end: ret void
}}
"""

_POOL = f"""
define internal i64 @pool_size(ptr %api, ptr %context) {{
%size = alloca i64
{_call("error", _THREADS, "ptr %context", "ptr %size")}
%has.pool = icmp eq ptr %error, null
br i1 %has.pool, label %known, label %none
known:
%threads = load i64, ptr %size
ret i64 %threads
none:
{_call("destroy", _ERROR_DESTROY, "ptr %error")}
ret i64 1
}}

define internal void @schedule(ptr %api, ptr %context, ptr %job) noinline {{
{_call("error", _SCHEDULE, "ptr %context", "ptr @work", "ptr %job")}
ret void
}}
"""

# Only one thread at a time may publish.
_PUBLISH = f"""
define void @publish(ptr %kernel) {{
{_field("key", "i64", "Kernel", "kernel", 0)}
%number = urem i64 %key, {_SLOTS}
%slot = getelementptr ptr, ptr @kernels, i64 %number
%first = load ptr, ptr %slot
%next.at = getelementptr %Kernel, ptr %kernel, i32 0, i32 2
store ptr %first, ptr %next.at
store atomic ptr %kernel, ptr %slot release, align 8
ret void
}}
"""

# A thread counts itself before it looks for the loader. So once that is gone, and the count has
# been seen at 0, no thread calls it again.
_CLOSE_LOADER = """
define i64 @close_loader() {
store atomic ptr null, ptr @loader seq_cst, align 8
%remaining = load atomic i64, ptr @threads_in_loader seq_cst, align 8
ret i64 %remaining
}
"""

_FIND_KERNEL = f"""
define internal ptr @find_kernel(i64 %key, ptr %text) {{
%number = urem i64 %key, {_SLOTS}
%slot = getelementptr ptr, ptr @kernels, i64 %number
%first = load atomic ptr, ptr %slot acquire, align 8
br label %search
search:
%known = phi ptr [%first, %0], [%next, %compare]
%at.end = icmp eq ptr %known, null
br i1 %at.end, label %ask, label %compare
compare:
{_field("its.key", "i64", "Kernel", "known", 0)}
{_field("next", "ptr", "Kernel", "known", 2)}
%same = icmp eq i64 %its.key, %key
br i1 %same, label %found, label %search
found: ret ptr %known
ask:
%loaded = call ptr @ask_loader(ptr %text, i1 false)
ret ptr %loaded
}}

define internal ptr @ask_loader(ptr %text, i1 %must.optimise) noinline {{
atomicrmw add ptr @threads_in_loader, i64 1 seq_cst
%loader = load atomic ptr, ptr @loader seq_cst, align 8
%closed = icmp eq ptr %loader, null
br i1 %closed, label %leave, label %load
load:
{_field("characters", "ptr", "Text", "text", 0)}
{_field("length", "i64", "Text", "text", 1)}
%loaded = call ptr %loader(ptr %characters, i64 %length, i1 zeroext %must.optimise)
br label %leave
leave:
%kernel = phi ptr [null, %0], [%loaded, %load]
atomicrmw sub ptr @threads_in_loader, i64 1 seq_cst
ret ptr %kernel
}}
"""

_COUNT_ACTIVE = f"""
{item("flag", "i8", "flags", "%run")}
%one = zext i8 %flag to i64
%counted = load i64, ptr %tally
%more = add i64 %counted, %one
store i64 %more, ptr %tally
"""

_NOTE_ARRAY = f"""
%is.fixed = icmp slt i64 %array, %fixed
%operand = add i64 %array, 2
%result = sub i64 %array, %fixed
%list = select i1 %is.fixed, ptr %operands, ptr %results
%index = select i1 %is.fixed, i64 %operand, i64 %result
{item("buffer", "ptr", "list", "%index")}
{_field("data", "ptr", "Buffer", "buffer", 3)}
%slot = getelementptr %Job, ptr %job, i32 0, i32 11, i64 %array
store ptr %data, ptr %slot
"""

_JOB = (
    *("i64 0", "i64 %blocks", "i64 %threads", "ptr %api", "ptr %future", "ptr %kernel"),
    *("ptr %layout", "i64 %blocks", "i64 %active", "i32 %count", "%Text %source"),
)
_FILL_JOB = "\n".join(
    f"%job.{i} = getelementptr %Job, ptr %job, i32 0, i32 {i}\nstore {value}, ptr %job.{i}"
    for i, value in enumerate(_JOB)
)

_HANDLER = f"""
define ptr @handler(ptr %frame) {{
%tally = alloca i64
{_field("extension", "ptr", "Frame", "frame", 1)}
%plain = icmp eq ptr %extension, null
br i1 %plain, label %execute, label %extended
extended:
{_field("kind", "i32", "Extension", "extension", 1)}
%asks = icmp eq i32 %kind, {_METADATA_EXTENSION}
br i1 %asks, label %describe, label %execute
describe:
{_field("metadata", "ptr", "Extension", "extension", 3)}
%version = getelementptr %Metadata, ptr %metadata, i32 0, i32 3
store <2 x i32> {_VERSION}, ptr %version, align 4
%traits = getelementptr %Metadata, ptr %metadata, i32 0, i32 5
store i32 0, ptr %traits
ret ptr null

execute:
{_field("api", "ptr", "Frame", "frame", 2)}
{_field("context", "ptr", "Frame", "frame", 3)}
{_field("operands", "ptr", "Frame", "frame", 5, 4)}
{_field("results", "ptr", "Frame", "frame", 6, 4)}
{_field("attributes", "ptr", "Frame", "frame", 7, 5)}
{item("text", "ptr", "attributes", "0")}
{item("numbers", "ptr", "attributes", "1")}
{_field("layout", "ptr", "Array", "numbers", 2)}
{_field("key", "i64", "Layout", "layout", 0)}
{_field("most.threads", "i64", "Layout", "layout", 1)}
{_field("width", "i64", "Layout", "layout", 2)}
{_field("arrays", "i64", "Layout", "layout", 3)}
{_field("fixed", "i64", "Layout", "layout", 4)}
{_field("runs", "i64", "Layout", "layout", 5)}
{item("count.buffer", "ptr", "operands", "0")}
{_field("count.data", "ptr", "Buffer", "count.buffer", 3)}
%count = load i32, ptr %count.data
{item("flags.buffer", "ptr", "operands", "1")}
{_field("flags", "ptr", "Buffer", "flags.buffer", 3)}
store i64 0, ptr %tally
{loop("run", "%runs", _COUNT_ACTIVE)}
%active = load i64, ptr %tally
%has.runs = icmp sgt i64 %active, 0
%has.steps = icmp sgt i32 %count, 0
%has.work = and i1 %has.runs, %has.steps
br i1 %has.work, label %find, label %end

find:
%kernel = call ptr @find_kernel(i64 %key, ptr %text)
%missing = icmp eq ptr %kernel, null
br i1 %missing, label %fail, label %divide
fail:
{_call("error", _ERROR_CREATE, "ptr @message", f"i64 {_INTERNAL_ERROR}")}
ret ptr %error

divide:
%padded = add i64 %active, %width
%almost = sub i64 %padded, 1
%blocks = udiv i64 %almost, %width
%pool = call i64 @pool_size(ptr %api, ptr %context)
%usable = call i64 @llvm.smin.i64(i64 %pool, i64 %most.threads)
%threads = call i64 @llvm.smin.i64(i64 %usable, i64 %blocks)
%helpers = sub i64 %threads, 1
%shared = icmp sgt i64 %helpers, 0
br i1 %shared, label %promise, label %start
promise:
{_call("create", _FUTURE_CREATE, "ptr null")}
%created = load ptr, ptr %create.2
%frame.future = getelementptr %Frame, ptr %frame, i32 0, i32 8
store ptr %created, ptr %frame.future
br label %start

start:
%future = phi ptr [null, %divide], [%created, %promise]
%job.end = getelementptr %Job, ptr null, i32 0, i32 11, i64 %arrays
%job.size = ptrtoint ptr %job.end to i64
%job = call ptr @malloc(i64 %job.size)
%source = load %Text, ptr %text
{_FILL_JOB}
{loop("array", "%arrays", _NOTE_ARRAY)}
{loop("helper", "%helpers", "call void @schedule(ptr %api, ptr %context, ptr %job)")}
call void @work(ptr %job)
br label %end
end: ret ptr null
}}
"""

MODULE = "".join(
    [_TYPES, _RUN_BLOCK, _WORK, _POOL, _PUBLISH, _CLOSE_LOADER, _FIND_KERNEL, _HANDLER]
)
