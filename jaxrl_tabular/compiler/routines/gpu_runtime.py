"""What a routine needs in a thread of a GPU, in place of `runtime` and `team`, as LLVM IR.

The thread has a room of fixed size, in the last of its arrays. A routine that needs more fails as
it does when memory runs out.
"""

from jaxrl_tabular.compiler.routines.runtime import CONTEXT, FAILED, LIMIT, WORK, field

# Memory is reused for other types, so LLVM must not move an access across these calls.
MODULE = f"""
define internal noalias ptr @allocate(ptr %context, i64 %bytes) noinline {{
%padded = add i64 %bytes, 63
%size = and i64 %padded, -64
%free = load ptr, ptr %context
%end = getelementptr i8, ptr %free, i64 %size
%limit.at = {field(LIMIT)}
%limit = load ptr, ptr %limit.at
%fits = icmp ule ptr %end, %limit
br i1 %fits, label %take, label %fail
take:
store ptr %end, ptr %context
ret ptr %free
fail:
%failed.at = {field(FAILED)}
store i64 1, ptr %failed.at
ret ptr null
}}

define internal void @release(ptr %context, ptr %free, ptr %kept, i64 %used) noinline {{
store ptr %free, ptr %context
ret void
}}

define internal void @spend(ptr %context, i64 %work) {{
%total.at = {field(WORK)}
%before = load i64, ptr %total.at
%total = add i64 %before, %work
store i64 %total, ptr %total.at
ret void
}}

define internal double @share(ptr %context, ptr %function, ptr %arguments, i64 %count, i64 %work)
alwaysinline {{
%only = call double %function(ptr %context, ptr %arguments, i64 0, i64 %count)
ret double %only
}}
"""


def entry(parameters: str, arrays: int) -> str:
    """`@loop`, which calls `@main`. `%count` is the bytes of the room."""
    return f"""
define internal void @loop({parameters}) #0 {{
%own.at = getelementptr ptr, ptr %pointers, i64 {arrays - 1}
%own = load ptr, ptr %own.at
%beyond = getelementptr i8, ptr %own, i64 63
%first = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -64)
%limit = getelementptr i8, ptr %own, i32 %count
%context = alloca {CONTEXT}
store {CONTEXT} zeroinitializer, ptr %context
store ptr %first, ptr %context
%limit.at = {field(LIMIT)}
store ptr %limit, ptr %limit.at
call void @main(ptr %context, ptr %pointers)
ret void
}}
"""
